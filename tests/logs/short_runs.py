"""Short runs on logs, and the commands that read them."""

import onnxruntime

import qfleet
from qfleet.cli import main

QUICK = {
    "steps": 600,
    "hidden_sizes": (16,),
    "target_update_period": 10,
    "learning_rate": 0.01,
    "progress": False,
    "eval_every": 0,
}


def learn(run_dir, data, **settings):
    return qfleet.train(data=data, run_dir=run_dir, **QUICK | settings)


def output_of(capsys, *words, status=0):
    capsys.readouterr()
    assert main(list(map(str, words))) == status
    return capsys.readouterr()


def exported(run_dir):
    assert main(["export", str(run_dir)]) == 0
    return onnxruntime.InferenceSession(run_dir / "policy.onnx")
