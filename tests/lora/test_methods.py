"""LoKr, LoHa and DoRA, against comfy-kitchen's eager adapters and PEFT."""

import pytest
import torch
from comfy_kitchen.backends.eager.adapters.decompose import WEIGHT, weight_decompose
from comfy_kitchen.backends.eager.adapters.loha import loha_merge
from comfy_kitchen.backends.eager.adapters.lokr import lokr_merge
from safetensors.torch import save_file

import vcore
from tests.helpers import SMALL, error
from tests.lora.files import assert_weights, base_weights

# By diffusers' name and ComfyUI's. The first is the middle of a layer that vcore fuses, and the last a convolution.
LAYERS = {
    "blocks.1.attn1.to_k": "blocks.1.self_attn.k",
    "blocks.0.ffn.net.0.proj": "blocks.0.ffn.0",
    "patch_embedding": "patch_embedding",
}
ALPHA, RANK, STRENGTH = 6.0, 3, 0.7
METHODS = ("loha", "lokr", "lokr-low-rank", "lokr-both-low-rank", "dora", "dora-columns", "loha-dora")


def adapter(method, weight, generator):
    """The tensors under ComfyUI's keys, and the weight that they make."""
    (rows, inputs), columns, scale = weight.shape[:2], weight[0].numel(), ALPHA / RANK

    def draw(**shapes):
        return {key: 0.2 * torch.randn(shape, generator=generator) for key, shape in shapes.items()}

    zero, up, down = torch.zeros_like(weight), (rows, RANK), (RANK, columns)
    if method.startswith("loha"):
        own = draw(hada_w1_a=up, hada_w1_b=down, hada_w2_a=up, hada_w2_b=down)
        delta = loha_merge(zero, *own.values(), scale)
    elif method == "lokr":
        own = draw(lokr_w1=(4, 2), lokr_w2=(rows // 4, inputs // 2, *weight.shape[2:]))
        delta = lokr_merge(zero, own["lokr_w1"], own["lokr_w2"].flatten(1))
    elif method.startswith("lokr"):
        own = draw(lokr_w1_a=(4, RANK), lokr_w1_b=(RANK, 2)) if "both" in method else draw(lokr_w1=(4, 2))
        own |= draw(lokr_w2_a=(rows // 4, RANK), lokr_w2_b=(RANK, columns // 2))
        first = own["lokr_w1"] if "lokr_w1" in own else own["lokr_w1_a"] @ own["lokr_w1_b"]
        delta = lokr_merge(zero, first, own["lokr_w2_a"] @ own["lokr_w2_b"], scale)
    else:
        own = draw(**{"lora_up.weight": up, "lora_down.weight": down})
        delta = scale * torch.mm(*own.values()).view_as(weight)
    own["alpha"] = torch.tensor(ALPHA)
    if "dora" not in method:
        return own, weight + STRENGTH * delta
    on_output = "columns" not in method
    own["dora_scale"] = 0.5 + torch.rand((rows, 1) if on_output else (1, inputs), generator=generator)
    return own, weight_decompose(weight, own["dora_scale"], STRENGTH, on_output, delta=delta, base_role=WEIGHT)[0]


def write(path, method, base, layers=LAYERS):
    tensors, expected, generator = {}, dict(base), torch.Generator().manual_seed(0)
    for layer, theirs in layers.items():
        own, expected[f"{layer}.weight"] = adapter(method, base[f"{layer}.weight"], generator)
        tensors |= {f"diffusion_model.{theirs}.{key}": x for key, x in own.items()}
    save_file(tensors, path)
    return (path, STRENGTH), expected


@pytest.fixture(scope="module")
def pipe(tiny):
    return vcore.load(tiny(), device="cpu")


@pytest.mark.parametrize("method", METHODS)
def test_merged_or_for_one_request_it_gives_the_oracles_weights(pipe, tiny, tmp_path, method):
    lora, expected = write(tmp_path / "a.safetensors", method, base_weights(tiny()))
    pipe.set_lora(lora)
    assert_weights(pipe, expected)
    latents = pipe.denoise("a ball", **SMALL)
    pipe.set_lora(None)
    assert (
        error(pipe.denoise("a ball", lora=lora, **SMALL), latents)
        < 1e-6
        < error(pipe.denoise("a ball", **SMALL), latents)
    )


@pytest.mark.parametrize("method", ["lokr", "loha", "dora"])
def test_a_stored_layer_that_vcore_splits_is_changed_in_parts(hunyuan, tmp_path, method):
    base, prefix = base_weights(hunyuan), "single_transformer_blocks.0."
    parts = [f"{prefix}{name}.weight" for name in ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp")]
    joined = {"joined.weight": torch.cat([base[name] for name in parts])}
    lora, changed = write(tmp_path / "a.safetensors", method, joined, {"joined": "single_blocks.0.linear1"})
    expected = base | dict(zip(parts, changed["joined.weight"].split([len(base[name]) for name in parts]), strict=True))
    assert_weights(vcore.load(hunyuan, device="cpu", lora=lora), expected)


@pytest.mark.parametrize("method", ["dora", "loha", "lokr"])
def test_pefts_folders_merge_as_peft_merges_them(pipe, tiny, tmp_path, method):
    import peft
    from diffusers import WanTransformer3DModel

    shared = {"r": 2, "target_modules": ["to_k", "proj_out"]}
    config = {
        "dora": peft.LoraConfig(lora_alpha=5, use_dora=True, **shared),
        "loha": peft.LoHaConfig(alpha=5, **shared),
        "lokr": peft.LoKrConfig(alpha=5, **shared),
    }[method]
    torch.manual_seed(0)
    model = peft.get_peft_model(WanTransformer3DModel.from_pretrained(tiny() / "transformer"), config)
    for parameter in (x for x in model.parameters() if x.requires_grad):
        parameter.detach().add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(tmp_path)
    pipe.set_lora(tmp_path)
    assert_weights(pipe, dict(model.merge_and_unload().state_dict()))


def test_mistakes(pipe, tiny, cli, tmp_path):
    (file, _), _ = write(tmp_path / "a.safetensors", "lokr", base_weights(tiny()))
    assert "is a LoKr" in cli("lora", "convert", file, "-m", tiny(), "--to", "kohya", "-o", "b.safetensors")[2]
    for tensors, message in [
        ({"lokr_w1": torch.ones(4, 2)}, "other factor is missing"),
        ({"lokr_w1": torch.ones(4, 2), "lokr_w2": torch.ones(4, 25)}, r"\[4, 2\] x \[4, 25\] does not fit \[16, 48\]"),
        ({"lokr_w1": torch.ones(4), "lokr_w2": torch.ones(4, 48)}, "does not fit"),
        ({"hada_w1_a": torch.ones(16, 2), "hada_w1_b": torch.ones(2, 48)}, "other factor is missing"),
        ({"dora_scale": torch.ones(16, 1)}, "no key"),
    ]:
        save_file({f"proj_out.{key}": x for key, x in tensors.items()}, file)
        with pytest.raises(vcore.VcoreError, match=message):
            pipe.set_lora(file)
