import os
import socket
import subprocess
import sys

import numpy as np
import pytest

from examples import accumulation, face_recognition, from_config, linen_cnn, nnx_cnn, two_losses
from tests.helpers import ROOT

pytestmark = pytest.mark.sampled(1)


@pytest.mark.parametrize("example", [linen_cnn, nnx_cnn])
@pytest.mark.sampled(0)
def test_a_cnn_resumes_exactly_and_survives_a_spoiled_batch(example, tmp_path, capsys):
    clean = example.main(["--steps", "150"])
    example.main(["--steps", "70", "--checkpoints", str(tmp_path)])
    assert example.main(["--steps", "150", "--checkpoints", str(tmp_path)]) == clean
    assert "resumed at step 70" in capsys.readouterr().out
    loss, accuracy = example.main(["--steps", "150", "--spoil", "140"])
    assert "skipped_steps=1" in capsys.readouterr().out
    assert np.isfinite(loss)
    assert accuracy >= clean[1] - 0.01 > 0.95


@pytest.mark.parametrize("example", [accumulation, two_losses, from_config])
def test_an_example_learns(example):
    assert example.main([])[1] > 0.95


def test_face_recognition_names_the_part_and_backs_off_once(capsys):
    assert face_recognition.train(face_recognition.parse(["--steps", "100"])) > 0.9
    assert capsys.readouterr().out.splitlines()[:2] == [
        "step 50: classifier overflowed; both parts skipped, scale 32768",
        "step 51: backbone overflowed; both parts skipped, scale 16384",
    ]


@pytest.mark.sampled(0)
def test_two_processes_agree_when_one_overflows():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "examples.face_recognition", "--steps", "8", "--cpu-devices", "1"]
    command += ["--coordinator", address, "--processes", "2", "--process"]
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    options = {"cwd": ROOT, "env": {**environment, "JAX_PLATFORMS": "cpu"}, "text": True, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([*command, index], **options) for index in "01"]
    try:
        outputs = [process.communicate(timeout=180)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    first, second = (output[output.index("step 4") :] for output in outputs)
    assert first == second  # with the scale, the counts and a checksum of the replicated parameters
    assert "loss_scale=16384, finite=True, applied_steps=6, skipped_steps=2" in first


def test_the_recipe_example_explains_a_bad_file(tmp_path, capsys):
    (tmp_path / "bad.yaml").write_text("Optimizer: {name: Momentun, lr: 0.1}")
    with pytest.raises(SystemExit):
        from_config.main([str(tmp_path / "bad.yaml")])
    assert "Did you mean 'Momentum'" in capsys.readouterr().err
