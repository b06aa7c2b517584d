"""The `spark.python.daemon.module` of a direct run, whose workers share the driver's installation."""

from shortlist.engines.spark.internals import run_python_daemon

if __name__ == "__main__":
    run_python_daemon()
