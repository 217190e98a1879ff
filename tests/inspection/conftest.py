from cli.conftest import corpus, get_cli_error, run_cli  # noqa: F401
