"""Builds or updates the Shortlist index, then publishes the day's recommendations and similar items.

Settings come from `conf/airflow.toml`, or from the file that `SHORTLIST_AIRFLOW_CONFIG` names.
"""

import os
import re
import tomllib
from collections.abc import Mapping
from datetime import UTC, datetime, time, timedelta
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from airflow.providers.apache.spark.operators.spark_submit import SparkSubmitOperator
from airflow.sdk import DAG, Asset, AssetAll, AssetOrTimeSchedule, CronTriggerTimetable
from airflow.sdk.exceptions import AirflowFailException

SETTINGS_FILE = Path(
    os.environ.get("SHORTLIST_AIRFLOW_CONFIG") or Path(__file__).resolve().parents[1] / "conf/airflow.toml"
)
# Runs that are triggered by hand or by an asset may have no logical date, and then no `ds`.
RUN_TIME = "(dag_run.logical_date or dag_run.run_after)"
PLACEHOLDERS = {
    "{date}": "{{ " + RUN_TIME + ".strftime('%Y-%m-%d') }}",
    "{time}": "{{ " + RUN_TIME + ".isoformat() }}",
}
INDEX_WRITERS = ("build-index", "update-index")
INDEX_READERS = ("recommend", "similar-items")
ROLES_BY_OPTION = {
    "items-where": ["items"],
    "users-where": ["users"],
    "exclude-where": ["exclude"],
    "as-of": ["items", "users", "exclude", "truth"],
}
MAX_UNDATED_RUN_AGE = timedelta(days=1)


def read_toml(path: Path) -> dict[str, Any]:
    return tomllib.loads(path.read_text(encoding="utf-8-sig"))


def normalize_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    """A config file may write `_` for `-`."""
    return {
        key.replace("_", "-"): normalize_keys(value) if isinstance(value, dict) else value
        for key, value in table.items()
    }


def resolve_setting_path(setting: str) -> Path:
    return (SETTINGS_FILE.parent / settings[setting]).resolve()


def read_spark_settings() -> dict[str, str]:
    """The properties file, to be passed key by key: `--properties-file` would hide spark-defaults.conf."""
    text = re.sub(r"\\\n\s*", "", resolve_setting_path("properties").read_text(encoding="utf-8-sig"))
    pairs = re.findall(r"^[ \t]*([^#!\s=:][^\s=:]*)[ \t]*[=:]?[ \t]*(.*)", text, re.MULTILINE)
    return {key: re.sub(r"\\(.)", r"\1", value.rstrip()) for key, value in pairs}


def get_option_values(command: str, option: str) -> list[str]:
    """The values of one of a command's options in `[commands]`."""
    words = [
        word for argument in commands.get(command, []) for word in re.split(r"(?<=\w)=", argument, maxsplit=1)
    ]
    return [value for flag, value in pairwise(words) if flag == f"--{option}"]


def list_addresses(command: str, *roles: str) -> list[str]:
    """The addresses that a command has in these roles."""
    command_config = config.get(command, {})
    values = []
    for role in roles:
        layers = [
            config.get(role, []) if command_config.get(role) != [] else [],
            command_config.get(role, []),
            get_option_values(command, role),
        ]
        # Exclusions are cumulative. For any other role, the last layer that is set wins.
        values += layers if role == "exclude" else [layer for layer in layers if layer][-1:]
    return [address for value in values for address in ([value] if isinstance(value, str) else value)]


def list_assets(command: str, *roles: str) -> list[Asset]:
    return [Asset(address) for address in list_addresses(command, *roles) if "{" not in address]


def create_schedule() -> AssetOrTimeSchedule | CronTriggerTimetable | AssetAll | None:
    nightly = CronTriggerTimetable(settings["cron"], timezone="UTC") if "cron" in settings else None
    refreshed = AssetAll(*list_assets("run", "items", "users")) if settings["on-refresh"] else None
    if nightly and refreshed:
        return AssetOrTimeSchedule(timetable=nightly, assets=refreshed)
    return nightly or refreshed


def list_version_options(command: str) -> list[tuple[str, str]]:
    """Pin a run's later tasks to the index version that its first task built, despite concurrent runs."""
    builder, *others = commands
    readers = [
        other
        for other in others
        if builder in INDEX_WRITERS
        and other in INDEX_READERS
        and list_addresses(other, "index") == list_addresses(builder, "index")
        and not get_option_values(other, "index-version")
    ]
    holds = [("hold-for", reader) for reader in readers if command == builder]
    return [("index-tag", "{{ run_id }}"), *holds] if holds or command in readers else []


def check_inputs_are_dated(context: Mapping[str, Any]) -> None:
    """Fail a run for a past date that would replace that date's lists with ones from the current inputs."""
    run_time = context["dag_run"].logical_date or context["dag_run"].run_after
    arguments = [*settings.get("rows", {}).values(), *chain.from_iterable(commands.values())]
    is_dated = any(marker in argument for argument in arguments for marker in (*PLACEHOLDERS, "{{"))
    if datetime.now(UTC) - run_time > MAX_UNDATED_RUN_AGE and not (
        is_dated or settings.get("undated-backfills")
    ):
        raise AirflowFailException(
            f"The run for {run_time:%Y-%m-%d} would read the current inputs. Select that date's rows under "
            f"[rows] in {SETTINGS_FILE}, or set undated-backfills = true there."
        )


def create_submit_task(command: str) -> SparkSubmitOperator:
    if command in INDEX_WRITERS:
        input_roles = ["items", "users"]
        output_roles = ["index"]
        options = []
    else:
        input_roles = [
            "index",
            "items",
            *(["users", "exclude", "truth"] if command != "similar-items" else []),
        ]
        output_roles = ["output", "changes-output"]
        options = [("run-date", "{date}")]
    options += list_version_options(command)
    for option, value in settings.get("rows", {}).items():
        if option not in ROLES_BY_OPTION:
            raise ValueError(f"[rows] in {SETTINGS_FILE} takes {', '.join(ROLES_BY_OPTION)}, not {option}.")
        if list_addresses(command, *(role for role in ROLES_BY_OPTION[option] if role in input_roles)):
            options.append((option, value))
    arguments = [f"--{option}={value}" for option, value in options if not get_option_values(command, option)]
    arguments += commands[command]
    for placeholder, template in PLACEHOLDERS.items():
        arguments = [argument.replace(placeholder, template) for argument in arguments]
    return SparkSubmitOperator(
        task_id=command,
        name=f"shortlist {command}",
        conn_id=settings["connection"],
        application=str(resolve_setting_path("jobs") / f"{command.replace('-', '_')}.py"),
        application_args=["--config", str(resolve_setting_path("config")), *arguments],
        conf=read_spark_settings(),
        archives=f"{settings['archive']}#environment" if "archive" in settings else None,
        deploy_mode="client",  # The driver reads the config file from this machine.
        pre_execute=check_inputs_are_dated,
        inlets=list_assets(command, *input_roles),
        outlets=list_assets(command, *output_roles),
    )


settings = read_toml(SETTINGS_FILE)
config = normalize_keys(read_toml(resolve_setting_path("config")))
commands: dict[str, list[str]] = settings["commands"]

with DAG(
    "shortlist_nightly",
    doc_md=__doc__,
    schedule=create_schedule(),
    start_date=datetime.combine(settings["start-date"], time(), UTC),
    catchup=False,
    max_active_runs=1,  # Backfills have a limit of their own.
    default_args={"retries": settings["retries"], "retry_delay": timedelta(minutes=5)},
) as dag:
    first, *rest = map(create_submit_task, commands)
    first >> rest
