"""Runs the commands of docs/movielens.md, as written, on generated ratings."""

import re
import runpy
import shlex
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

ROOT = Path(__file__).parents[2]
GENRES = ["Action", "Comedy", "Drama", "Horror", "Romance", "Western"]
FILMS = np.arange(200, 290)


def extract_commands():
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "movielens.md").read_text(), re.DOTALL)
    return [shlex.split(line) for line in "".join(blocks).replace("\\\n", " ").splitlines()]


def write_download(directory):
    """Each user rates 12 of the 15 films of one genre, and 3 others."""
    directory.mkdir()
    rng = np.random.default_rng(0)
    films = [(film, f'Film, "{film}" (1999)', f"{GENRES[film % 6]}|IMAX") for film in FILMS]
    pd.DataFrame(films, columns=["movieId", "title", "genres"]).to_csv(directory / "movies.csv", index=False)
    ratings = []
    for user in range(1, 61):
        liked = user % 6 == FILMS % 6
        rated = [*rng.permutation(FILMS[liked])[:12], *rng.permutation(FILMS[~liked])[:3]]
        ratings += [(user, film, 4.5, rng.integers(10**9)) for film in rated]
    columns = ["userId", "movieId", "rating", "timestamp"]
    pd.DataFrame(ratings, columns=columns).to_csv(directory / "ratings.csv", index=False)


def read_item_lists(path):
    table = pd.read_parquet(path)
    return {key: [entry["item_id"] for entry in entries] for key, entries in table.itertuples(index=False)}


@pytest.mark.only("local")
@pytest.mark.usefixtures("spark")
def test_walkthrough_commands_give_the_documented_results(shortlist, tmp_path, monkeypatch, capsys):
    write_download(tmp_path / "ml-latest-small")
    printed = []
    for program, *words in extract_commands():
        # The shared JVM keeps its own working directory, so paths are made absolute.
        words = [str(tmp_path / word) if word.startswith(("build/", "ml-")) else word for word in words]
        if program == "shortlist":
            result = shortlist(*words)
            assert result.status == 0, result.err
            printed.append(result.out)
        else:
            monkeypatch.setattr("sys.argv", words)
            runpy.run_path(str(ROOT / words[0]), run_name="__main__")
            printed.append(capsys.readouterr().out)

    output_directory = tmp_path / "build" / "movielens"
    top, comedies, varied, similar = (
        read_item_lists(output_directory / name) for name in ("top", "comedies", "varied", "similar")
    )
    seen, held_out = (
        pd.read_parquet(output_directory / name).groupby("user_id").item_id.agg(set)
        for name in ("seen", "held-out")
    )
    for user in range(1, 61):
        assert len(top[user]) == len(varied[user]) == 10
        assert not seen[user] & {*top[user], *comedies[user], *varied[user]}
        unseen_comedies = set(FILMS[FILMS % 6 == 1]) - seen[user]
        assert (
            len(unseen_comedies & set(comedies[user])) == len(comedies[user]) == min(10, len(unseen_comedies))
        )
        assert max(Counter(film % 6 for film in varied[user]).values()) == 2
    assert 260 not in similar[260]
    assert similar[260][0] % 6 == 260 % 6
    assert re.findall(r'Film, "(\d+)" \(1999\)', printed[2]) == [str(film) for film in top[15]]
    precision = np.mean([len(held_out[user] & set(top[user])) / 10 for user in top])
    assert float(re.search(r"Precision@10\s+(\S+)", printed[-2])[1]) == pytest.approx(precision, abs=1e-4)
    assert precision > 0.1
    assert "Most recommended items" in (output_directory / "report.html").read_text()
