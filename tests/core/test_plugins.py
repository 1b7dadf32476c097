import json
import subprocess
import sys
from importlib import metadata

import pytest
import torch

import vcore
from tests.helpers import SMALL, SMALL_FLAGS, edit_json, error, picture
from vcore._engine import registry as _registry

BACKEND = """
    import torch
    from vcore.attention import AttentionBackend, Plan
    from vcore.dense import dense_attention
    from vcore.options import Options

    CALLS = []

    class ShuffleOptions(Options):
        most_tokens: int = 1000

    class Shuffle(AttentionBackend):
        options_type = ShuffleOptions

        def unsupported(self, case):
            if torch.tensor(case.geometry.grid).prod() > self.options.most_tokens:
                return "there are too many tokens"

        def kernel(self, case):
            return "a shuffle"

        def plan(self, case):
            tokens = int(torch.tensor(case.geometry.grid).prod())
            return Plan(case, torch.randperm(tokens, device=case.device))

        def attend(self, q, k, v, call):
            CALLS.append(call)
            return dense_attention(q, k, v)

    @hookimpl
    def vcore_attention_backends():
        return [Component("shuffle", f"{__name__}:Shuffle")]
"""


@pytest.mark.parametrize("arguments", [["--help"], ["plugins"], ["run", "--help"], ["doctor", "--help"]])
def test_light_commands_do_not_import_torch(arguments):
    script = f"import sys, vcore.cli; vcore.cli.main({arguments}); assert not {{'torch', 'numpy'}} & sys.modules.keys()"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "vcore" in result.stdout


@pytest.mark.parametrize(
    ("source", "api", "reason"),
    [
        ("raise ImportError('libfoo.so is gone')", 1, "ImportError: libfoo.so is gone"),
        ("raise SystemExit(3)", 1, "SystemExit"),
        ("", 99, "VCORE_API = 99"),
        ("@hookimpl\ndef vcore_models(): return 1 / 0", 1, "ZeroDivisionError"),
        ("@hookimpl\ndef vcore_modles(): return []", 1, "vcore_modles"),
        ("@hookimpl\ndef vcore_models(): return ['text']", 1, "Component"),
    ],
)
def test_a_broken_plugin_is_listed_and_harms_only_its_users(install, cli, tiny, source, api, reason):
    install("broken", source, api)
    listed = {plugin["name"]: plugin for plugin in json.loads(cli("plugins", "--json")[1])["plugins"]}
    assert reason in listed["broken"]["error"]
    assert listed["wan"]["error"] is None
    assert reason in cli("plugins")[1]
    assert cli("run", "a ball", "-m", tiny(), *SMALL_FLAGS)[0] == 0
    code, _, message = cli("run", "a ball", "-m", tiny(), "--attention", "its-backend")
    assert code == 1 and reason in message


def test_components_that_fail_on_first_use_harm_only_their_users(install, tiny):
    hooks = ("models", "validators", "attention_backends")
    install("late", "".join(f"@hookimpl\ndef vcore_{h}(): return [Component('late', 'absent:It')]\n" for h in hooks))
    assert len(vcore.load(tiny()).generate("a ball", **SMALL).frames) == 5
    with pytest.raises(vcore.VcoreError, match="'late' of late failed to load: ModuleNotFoundError"):
        vcore.load(tiny(), attention="late")


def test_two_claims_to_a_name_are_both_named(install, cli, tiny):
    install("first", BACKEND)
    install("second", BACKEND)
    with pytest.raises(vcore.VcoreError, match="first and second both register the attention backend 'shuffle'"):
        vcore.load(tiny(), attention="shuffle")
    assert "first and second" in cli("plugins")[1]


def test_a_missing_plugin_is_named(monkeypatch, tiny):
    entries = [entry for entry in metadata.entry_points(group="vcore") if entry.name == "core"]
    monkeypatch.setattr(_registry.registry(), "plugins", _registry.Registry(entries).plugins)
    with pytest.raises(vcore.VcoreError, match=r"Install vcore-wan.*pip install \./plugins/wan"):
        vcore.load(tiny())
    with pytest.raises(vcore.VcoreError, match="Install vcore-demo"):
        vcore.load()


def test_a_foreign_checkpoint_is_refused(checkpoint):
    edit_json(checkpoint / "model_index.json", _class_name="OtherPipeline")
    with pytest.raises(vcore.VcoreError, match=r"no installed plugin recognises .* OtherPipeline"):
        vcore.load(checkpoint)


def test_token_order_is_invisible_in_the_result(install, tiny):
    install("shuffler", BACKEND)
    settings = {**SMALL, "height": 64, "width": 96, "image": picture()}
    dense, shuffled = (
        vcore.load(tiny("ti2v"), device="cpu", attention=name).generate("a ball", **settings)
        for name in ("dense", "shuffle")
    )
    assert error(shuffled.latents, dense.latents) < 1e-5
    assert shuffled.settings["attention_kernel"] == "a shuffle"


def test_state_belongs_to_one_request_branch_and_expert(install, tiny):
    install("recorder", BACKEND)
    pipe = vcore.load(tiny("t2v-experts"), attention="shuffle")
    for _ in range(2):
        pipe.generate("a ball", **SMALL)
    calls = sys.modules["recorder"].CALLS
    assert [(call.step, call.layer) for call in calls[:8]] == [(s, n) for s in (0, 1) for _ in "+-" for n in (0, 1)]
    assert len({id(call.state) for call in calls}) == 2 * 2 * 2
    assert calls[0].hidden.shape == (1, 12, 48)


def test_a_backend_is_never_swapped_and_its_options_are_strict(install, cli, tiny):
    install("picky", BACKEND)
    run = ("run", "a ball", "-m", tiny(), *SMALL_FLAGS, "--attention", "shuffle")
    assert "too many tokens" in cli(*run, "--set", "attention.most_tokens=3")[2]
    assert "Did you mean 'most_tokens'?" in cli(*run, "--set", "attention.most_token=3")[2]


def test_a_backend_loads_its_own_weights(install, checkpoint):
    from safetensors.torch import load_file, save_file

    layer = "def layer_weights(self, heads, dim): return torch.nn.ModuleDict({'mix': torch.nn.Linear(dim, 1, False)})"
    install("weighted", BACKEND.replace("def kernel", f"{layer}\n\n        def kernel"))
    with pytest.raises(vcore.VcoreError, match=r"missing tensors: blocks\.0\.mix\.weight"):
        vcore.load(checkpoint, attention="shuffle")
    shard, mixes = next((checkpoint / "transformer").glob("*.safetensors")), torch.randn(2, 1, 16)
    save_file(load_file(shard) | {f"blocks.{i}.mix.weight": mixes[i].clone() for i in (0, 1)}, shard)
    vcore.load(checkpoint, attention="shuffle", device="cpu").generate("a ball", **SMALL)
    assert torch.equal(sys.modules["weighted"].CALLS[1].weights["mix"].weight, mixes[1])


def test_a_plugin_adds_a_command_a_checkpoint_a_stage_and_a_validator(install, cli, tiny):
    install(
        "everything",
        f"""
        from vcore.errors import Problem
        from vcore.options import Options
        from vcore.stage import FRAMES, Stage
        from vcore.validator import Validator

        class FillOptions(Options):
            level: int = 0

        class Fill(Stage):
            name, needs, provides, options_type = "fill", (FRAMES,), (FRAMES,), FillOptions
            def run(self, state, run):
                state[FRAMES] = (chunk * 0 + self.options.level for chunk in state[FRAMES])

        class NoCats(Validator):
            def check_request(self, request, model):
                return [Problem("prompt", "no cats", "one")] if "cat" in request.prompt else []

        def greet(name: str):
            print("hello", name)

        MINE = NamedCheckpoint({str(tiny())!r})
        vcore_stages = hookimpl(lambda: [Component("fill", "everything:Fill")])
        vcore_validators = hookimpl(lambda: [Component("no-cats", "everything:NoCats")])
        vcore_commands = hookimpl(lambda: [Component("greet", "everything:greet")])
        vcore_checkpoints = hookimpl(lambda: [Component("mine", "everything:MINE")])
        """,
    )
    assert cli("greet", "you")[:2] == (0, "hello you\n")
    run = ("run", "a cat", "-m", "mine", *SMALL_FLAGS)
    assert "request: prompt: expected no cats, found one" in cli(*run)[2]
    assert (
        "fill" in cli(*run, "--set", "validators.no-cats=false", "--stage", "fill", "--set", "stages.fill.level=9")[1]
    )
    assert (vcore.load("mine", stages={"fill": {"level": 9}}).generate("a ball", **SMALL).frames == 9).all()


def test_a_training_method_is_found_and_drives_a_dit(install, tiny):
    from vcore._engine.resolve import make
    from vcore.attention import Attention, Case, Geometry
    from vcore.dense import Dense
    from vcore.training import Batch

    install(
        "method",
        """
        import torch
        from vcore.training import Loss, Role, TrainingMethod

        class Flow(TrainingMethod):
            def roles(self):
                return {"student": Role(exported=True)}
            def losses(self, networks, batch):
                noise = torch.randn(batch.latents.shape, generator=batch.generators[0])
                velocity = networks["student"]((batch.latents + noise) / 2, torch.tensor([500.0]), batch.condition)
                yield Loss("student", (velocity - (noise - batch.latents)).square().mean())

        vcore_training_methods = hookimpl(lambda: [Component("flow", "method:Flow")])
        """,
    )
    dit = vcore.load(tiny(), device="cpu").part("dit").requires_grad_()
    plan = Dense().plan(Case(Geometry((2, 2, 2), 2, 3, 16), torch.device("cpu"), torch.float32, needs_grad=True))
    method = make("training method", "flow", None)
    networks = {
        role: lambda x, t, text: dit(x, t, dit.context(text), Attention(Dense(), plan)) for role in method.roles()
    }
    [loss] = method.losses(networks, Batch(1, torch.randn(1, 4, 2, 4, 4), torch.randn(1, 3, 24), (torch.Generator(),)))
    loss.value.backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in dit.parameters())
