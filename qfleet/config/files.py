# ruff: noqa
from qfleet.config.config_file import ConfigFile, config_text, dry_run_text, parse_config, parse_value, read_config, settings_text  # noqa: F401  # MOVED  # fmt: skip
