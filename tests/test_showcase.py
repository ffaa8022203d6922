"""The demo, the notebook, the sharded Llama and the pretrained models at full size. `make test-slow` runs them."""

import jax
import nbclient
import nbformat
import numpy as np
import pytest

import lossscale as ls
from examples import demo, finetune_gpt2, gpt2, photograph, repair_t5, small_llama, spikes
from examples.hub import ModelFilesError, load_tokenizer, model_files
from tests.helpers import ROOT

pytestmark = pytest.mark.slow


def test_the_demo_needs_scaling_and_gets_it(tmp_path):
    full, unscaled, scaled, per_tensor = demo.main(["--plot", str(tmp_path / "demo.png")]).values()
    assert abs(scaled - full) < 0.5
    assert abs(per_tensor - full) < 0.5
    assert unscaled < full - 3
    assert (tmp_path / "demo.png").stat().st_size > 10_000


def test_the_suggested_scale_suits_the_demo():
    patches, _ = photograph.load_patches()
    params = photograph.Autoencoder().init(jax.random.key(0), patches[:1])
    scale = ls.analyze(photograph.loss_fn, params, patches).suggested_scale
    trained, history = demo.train("suggested", ls.mixed_precision(scaler=ls.dynamic(scale)), patches)
    assert history["skipped_steps"][-1] == 0
    for weights in (params, trained):
        report = ls.analyze(photograph.loss_fn, weights, patches, loss_scale=scale)
        assert max(values.flushed for values in report.backward.values()) < 0.01


def test_the_tour_runs():
    notebook = nbformat.read(ROOT / "examples" / "tour.ipynb", as_version=4)
    resources = {"metadata": {"path": str(ROOT / "examples")}}
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("MPLBACKEND")
        nbclient.NotebookClient(notebook, timeout=600, resources=resources).execute()
    shown = [kind for cell in notebook.cells for output in cell.get("outputs", []) for kind in output.get("data", {})]
    assert (shown.count("image/png"), shown.count("text/html")) == (3, 3)


def test_a_sharded_llama_with_fused_attention_follows_float32():
    full, half = small_llama.main([]).values()
    assert 0 < np.abs(half.losses / full.losses - 1).max() < 0.02
    assert half.losses[-1] < half.losses[0] * 0.7


def test_the_spike_rule_saves_a_run_from_three_corrupted_batches():
    (clean, false_alarms), (guarded, skipped), (unguarded, _) = spikes.main([]).values()
    assert (false_alarms, skipped) == (0, 3)
    assert guarded == pytest.approx(clean, rel=0.01)
    assert unguarded > 1.2 * clean


def download(model):
    try:
        model_files(model, "config.json", "model.safetensors", "tokenizer.json")
    except ModelFilesError as error:
        pytest.skip(str(error))


@pytest.mark.pretrained
def test_distilgpt2_follows_float32():
    download("distilbert/distilgpt2")
    full, half, per_tensor, float8 = finetune_gpt2.main([]).values()
    assert 0 < np.abs(half.losses / full.losses - 1).max() < 0.01
    assert 0 < np.abs(per_tensor.losses / full.losses - 1).max() < 0.003
    assert per_tensor.skipped_steps == 0
    assert 0 < abs(float8.held_out_loss / full.held_out_loss - 1) < 0.005


@pytest.mark.pretrained
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_distilgpt2_gets_no_suggestion(policy):
    download("distilbert/distilgpt2")
    text = "The small house stands beside the river, and nobody has lived there for years."
    tokens = np.array([load_tokenizer("distilbert/distilgpt2").encode(text).ids])
    report = ls.analyze(finetune_gpt2.loss_fn, gpt2.load("distilbert/distilgpt2"), tokens, policy=policy)
    assert (report.suggested_deny, report.is_accurate) == ([], True)


@pytest.mark.pretrained
def test_flan_t5_is_repaired():
    download("google/flan-t5-small")
    full, half, repaired, share_in_float16, loss_error, gradient_error = repair_t5.main([])
    assert not ls.all_finite(half)
    assert repaired == pytest.approx(full, rel=0.01)
    assert share_in_float16 > 0.9
    assert loss_error < 0.001
    assert 0 < gradient_error < 0.005
