"""Which expert a LoRA goes to."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import vcore
from tests.lora.files import WAN_LAYERS, assert_weights, base_weights, factors, merged, save
from vcore.lora import Lora, trained_for
from vcore.lora._experts import expert_by_name

NAMES = {
    "style_000002000_high_noise": 1,
    "Seko-V1/low_noise_model": 2,
    "wan2.2_i2v_lightx2v_4steps_lora_v1_high_noise": 1,
    "Wan2.2-Lightning_I2V-A14B-4steps-lora_HIGH_fp16": 1,
    "Wan2.2-Fun-A14B-InP-low-noise-HPS2.1": 2,
    "WAN2.2-HighNoise_Film": 1,
    "filmlownoise": 2,
    "WAN-2.2-I2V-LOW-walk": 2,
    "walk-high-e20": 1,
    "walk_low_000010": 2,
    "WalkLow": 2,
    "walk_HN": 1,
    "high_heels_low_noise": 2,
    "low_noise/walk_high_noise": 1,
    "Wan2.2-T2V-A14B_high_noise_lora/epoch-4": 1,
    "walk_low_noise/20250801_10-00-00/epoch10/adapter_model": 2,
    "low_noise/styles/walk": None,
    "HighSpeedDynamics": None,
    "low_poly": None,
    "LOW_POLY": None,
    "slow_noise": None,
    "high_1080p": None,
    "low_rank_64": None,
    "thigh": None,
    "walk_high_and_low_noise": None,
    "high_noise/walk_high_low": None,
}


@pytest.mark.parametrize("name", NAMES)
def test_names(name):
    assert expert_by_name(Path(f"/loras/{name}.safetensors")) == NAMES[name]


@given(
    st.text("abcé猫019_-. ", max_size=12),
    st.sampled_from(["high", "low"]),
    st.sampled_from(["", "_", "-", " ", "."]),
    st.sampled_from([str.lower, str.upper, str.title]),
)
def test_any_spelling_of_the_noise_counts(other, level, separator, case):
    name = f"{other}_{case(level)}{separator}{case('noise')}_{other}.safetensors"
    assert expert_by_name(Path("/loras", name)) == {"high": 1, "low": 2}[level]
    assert expert_by_name(Path("/loras", f"{other}.safetensors")) is None


@pytest.fixture(scope="module")
def pipe(tiny):
    return vcore.load(tiny("t2v-experts"), device="cpu")


@pytest.fixture(scope="module")
def bases(tiny):
    return [base_weights(tiny("t2v-experts"), folder) for folder in ("transformer", "transformer_2")]


def assert_experts(pipe, bases, *pairs):
    for part, base, own in zip(("dit", "dit_2"), bases, pairs, strict=True):
        assert_weights(pipe, merged(base, own), part)


def record(expert, **settings):
    return {"version": 1, "expert": expert, "settings": settings}


def test_the_name_decides_with_a_notice_unless_the_user_does(pipe, bases, tiny, tmp_path, caplog):
    pairs = factors(bases[0], WAN_LAYERS)
    file = save(tmp_path / "walk_low_noise.safetensors", pairs)
    pipe.set_lora(f"{file}@1")
    assert_experts(pipe, bases, pairs, {})
    assert_weights(vcore.load(tiny(), device="cpu", lora=file), merged(base_weights(tiny()), pairs))
    assert "by its name" not in caplog.text
    pipe.set_lora(file)
    assert_experts(pipe, bases, {}, pairs)
    assert "goes to expert 2 (low noise)" in caplog.text
    assert pipe._engine.store.set_loras([Lora(file)]) == (Lora(file, expert=2),)


def test_the_record_outranks_the_name_and_yields_to_the_user(pipe, bases, tiny, tmp_path, caplog):
    pairs = factors(bases[0], WAN_LAYERS)
    file = save(tmp_path / "high_noise.safetensors", pairs, vcore=record(2))
    pipe.set_lora(file)
    assert_experts(pipe, bases, {}, pairs)
    pipe.set_lora(f"{file}@1")
    assert_experts(pipe, bases, pairs, {})
    assert "by its name" not in caplog.text
    with pytest.raises(vcore.VcoreError, match="trained on expert 2, and this model has 1"):
        vcore.Pipeline(tiny(), device="cpu", lora=file)


@pytest.mark.parametrize(
    "prefixes",
    [
        ("diffusion_model.transformer_1.", "diffusion_model.transformer_2."),  # ai-toolkit
        ("transformer.transformer_1.", "transformer.transformer_2."),
        ("pipe.dit.", "pipe.dit2."),  # DiffSynth
        ("transformer.", "transformer_2."),  # diffusers
    ],
)
def test_one_file_for_both(pipe, bases, tmp_path, prefixes):
    first, second = (factors(bases[0], WAN_LAYERS, seed) for seed in (1, 2))
    extra = load_file(save(tmp_path / "a.safetensors", second, lambda layer: prefixes[1] + WAN_LAYERS[layer]))
    file = save(tmp_path / "high_noise.safetensors", first, lambda layer: prefixes[0] + WAN_LAYERS[layer], extra=extra)
    pipe.set_lora(file)
    assert_experts(pipe, bases, first, second)
    pipe.set_lora(f"{file}@2")
    assert_experts(pipe, bases, {}, second)


def test_keys_for_the_first_expert_leave_the_second(pipe, bases, tmp_path):
    pairs = factors(bases[0], WAN_LAYERS)
    pipe.set_lora(save(tmp_path / "a.safetensors", pairs, lambda layer: f"diffusion_model.transformer_1.{layer}"))
    assert_experts(pipe, bases, pairs, {})


@pytest.mark.parametrize(("dialect", "output"), [("kohya", "new.safetensors"), ("peft", "new")])
def test_converting_records_the_expert(pipe, bases, tiny, cli, tmp_path, dialect, output):
    pairs = factors(bases[0], WAN_LAYERS)
    file = save(tmp_path / "a.safetensors", pairs, lambda layer: f"transformer_2.{layer}")
    assert cli("lora", "convert", file, "--to", dialect, "-o", output, "-m", tiny("t2v-experts"))[0] == 0
    pipe.set_lora(output)
    assert_experts(pipe, bases, {}, pairs)


def test_what_a_lora_was_trained_for(bases, tmp_path):
    def settings(**header):
        return trained_for(Lora(save(tmp_path / "a.safetensors", factors(bases[0], ["proj_out"]), **header).parent))

    assert settings() == {}
    assert settings(vcore=record(None, attention="vsa")) == {"attention": "vsa"}
    for header, message in [({"version": 2}, "newer vcore"), (record(0), "damaged.*expert"), ([], "JSON object")]:
        with pytest.raises(vcore.VcoreError, match=message):
            settings(vcore=header)
