"""Writes a saved policy as ONNX."""

from pathlib import Path
from typing import Any

from qfleet.errors import InputError
from qfleet.runs.policy_file import SavedPolicy
from qfleet.system.backends import cpu_only
from qfleet.system.files import prepare_output, write_atomically


def export_policy(saved: SavedPolicy, output: Path, torso: Any = None, agent: Any = None) -> None:
    """Writes the policy to `output`, once the model has been checked against it.

    Like loading, this runs no code that the files name: a user's own torso and agent are given,
    as objects or as `module:name`.
    """
    try:
        import onnx  # noqa: F401
    except Exception as error:  # A clash with protobuf is not an ImportError.
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"Exporting needs the onnx package, which does not import ({cause}). "
            'Install it with: pip install ".[onnx]" in a checkout of qfleet.'
        ) from None
    from qfleet.policy.export.model import policy_model

    prepare_output(output, [".onnx"])
    with cpu_only():
        model = policy_model(saved, torso, agent)
    write_atomically(output, model.SerializeToString())
