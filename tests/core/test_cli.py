import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import av
import pytest
from PIL import Image

from tests.helpers import SMALL_FLAGS, picture
from tests.parallel.ranks import CONTEXT
from vcore._engine import loading
from vcore.cli import main


def settings_of(path):
    with av.open(str(path)) as container:
        return json.loads(container.metadata["comment"])


def files(folder="."):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


@pytest.fixture
def run(cli, tiny):
    def run(*arguments):
        usual = {"-m": tiny(), **dict(zip(SMALL_FLAGS[::2], SMALL_FLAGS[1::2], strict=True))}
        return cli("run", *(word for pair in usual.items() if pair[0] not in arguments for word in pair), *arguments)

    return run


@pytest.fixture
def loads(monkeypatch):
    calls, load = [], loading.load_parts
    monkeypatch.setattr(loading, "load_parts", lambda *arguments: calls.append(1) or load(*arguments))
    return calls


def test_the_closing_line_has_times_kernel_seed_and_file(run):
    code, out, _ = run("a red ball", "--seed", 3, "--fps", 8)
    assert code == 0
    times = ", ".join(rf"{stage} [\d.]+ s" for stage in ("load", "text", "noise", "denoise", "decode", "write"))
    assert re.fullmatch(rf"{times} \| dense attention on .+ \| seed 3 \| a-red-ball-3\.mp4\n", out)
    stored = settings_of("a-red-ball-3.mp4")
    assert (stored["prompt"], stored["seed"], stored["fps"], stored["num_inference_steps"]) == ("a red ball", 3, 8, 2)


def test_nothing_is_overwritten_unasked(run, loads):
    Path("mine.mp4").write_text("mine")
    code, _, err = run("a ball", "-o", "mine.mp4")
    assert (code, Path("mine.mp4").read_text(), loads) == (1, "mine", [])
    assert "already exists" in err
    assert run("a ball", "-o", "mine.mp4", "--overwrite")[0] == 0
    assert settings_of("mine.mp4")["prompt"] == "a ball"
    for _ in range(2):
        run("a ball", "--seed", 1, "-o", "clips")
    assert [path.name for path in files("clips")] == ["a-ball-1-2.mp4", "a-ball-1.mp4"]


def test_one_frame_is_a_png_and_a_gif_can_be_asked_for(run):
    run("a ball", "--seed", 1, "--num-frames", 1)
    run("a ball", "--seed", 1, "--format", "gif")
    assert [path.read_bytes()[:4] for path in files()] == [b"GIF8", b"\x89PNG"]


def test_a_prompt_stays_text(run):
    prompt = "../../[bold]x[/]\x1b[2J {seed} $(id) %d"
    code, out, err = run(prompt, "--seed", 0)
    assert (code, files()) == (0, [Path("bold-x-2j-seed-id-d-0.mp4")])
    assert settings_of(files()[0])["prompt"] == prompt
    assert "\x1b" not in out + err + run("a ball", "-o", "\x1b[2J.avi")[2]


def test_fastvideos_spellings_work(cli, tiny):
    flags = "--num_inference_steps 7 --num_frames=9 --sp-size 1 --output-path clips/ --guidance_scale 2 --dry-run"
    plan = json.loads(cli("run", "--model-path", tiny(), "--prompt", "a --b_c", *flags.split())[1])
    assert (plan["prompt"], plan["num_inference_steps"], plan["num_frames"]) == ("a --b_c", 7, 9)
    assert plan["output"].startswith("clips/")


def test_a_dry_run_checks_the_files_but_loads_and_writes_nothing(cli, checkpoint, loads):
    code, out, _ = cli("run", "a ball", "-m", checkpoint, "--dry-run", "-o", "new/a.mp4")
    assert (code, loads, list(Path().iterdir())) == (0, [], [])
    assert json.loads(out)["runs"] == ["text", "noise", "denoise", "decode"]
    next(checkpoint.glob("vae/*.safetensors")).write_bytes(b"")
    assert "truncated" in cli("run", "a ball", "-m", checkpoint, "--dry-run")[2]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "prompt: a ball\nseed: 1\nfps: 5\nflow-shift: 2\nmodel.vae_dtype: float16\n"),
        ("a.toml", 'prompt = "a ball"\nseed = 1\nfps = 5\nflow_shift = 2\n[model]\nvae_dtype = "float16"\n'),
        ("a.json", '{"prompt": "a ball", "seed": 1, "fps": 5, "flow_shift": 2, "model": {"vae_dtype": "float16"}}'),
    ],
)
def test_set_beats_flags_which_beat_the_config(run, name, text):
    Path(name).write_text(text, "utf-8-sig", newline="\r\n")
    plan = json.loads(run("--config", name, "--seed", 2, "--fps", 6, "--set", "fps=7", "--dry-run")[1])
    assert (plan["prompt"], plan["flow_shift"], plan["seed"], plan["fps"]) == ("a ball", 2, 2, 7)
    assert plan["model_options"] == {"sampler": "scheduler", "vae_dtype": "float16"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give a prompt"),
        ([" "], "give a prompt"),
        (["a", "--prompt", "b"], "twice"),
        (["a", "red", "ball"], 'in quotes, as in: vcore run "a red ball"'),
        (["a", "-m", "m" * 300], "is not a folder"),
        (["a", "--image", "~nobody-at-all/a.png"], "cannot read"),
        (["a", "--prompts", "b.txt"], "not both"),
        (["a", "--hieght", 32], "'height'"),
        (["a", "--height", "tall"], "--height"),
        (["a", "--height", 40], "32 or 48"),
        (["a", "--set", "sead=1"], "Did you mean 'seed'"),
        (["a", "--set", "seed"], "NAME=VALUE"),
        (["a", "--steps", 2, "--num_inference_steps=3"], "--steps/--num-inference-steps takes one value"),
        (["a", "-oa.mp4", "--output", "b.mp4"], "was given 'a.mp4', 'b.mp4'"),
        (["--prompt", "a", "--prompt", "b"], "--prompt takes one value"),
        (["--prompts", "a.txt", "--prompts", "b.txt"], "--prompts takes one value"),
        (["a", "--set", "steps=2", "--set", "num-inference-steps=3"], "--set gives num_inference_steps twice"),
        (["a", "--seed", 1, "--seed", -1], "seed"),
        (["a", "--set", "seed=[]"], "seed"),
        (["a", "--tp-size", 0], "tp_size"),
        (["a", "--image", "absent.png"], "absent.png"),
        (["a", "--config", "absent.yaml"], "absent.yaml"),
        (["a", "-o", "a.avi"], "must end in"),
        (["a", "-o", "a.png"], "one frame, not 5"),
        (["a", "-o", "a.gif", "--fps", 60], "at most 50"),
        (["a", "-o", f"{__file__}/a.mp4"], "cannot write"),
        (["a", "-o", "a" * 300 + ".mp4"], "cannot write"),
        (["a", "--attention", "VSA"], "Did you mean 'vsa'"),
        (["a", "-m", "Wan"], "a family of models"),
        (["a", "-m", "dmeo"], "Did you mean 'demo'"),
        (["a", "-m", "./no/such/folder"], "is not a folder"),
        (["--prompts", "absent.txt"], "absent.txt"),
    ],
)
def test_a_mistake_gets_one_message_before_weights_load(run, loads, arguments, message):
    code, out, err = run(*arguments)
    assert code != 0 and message in err
    assert (out, loads, files()) == ("", [], [])


def test_a_flag_may_repeat_with_the_same_value(run):
    plan = json.loads(run("a", "--fps", 6, "--fps=6", "--seed", 1, "--seed", 1, "--dry-run", "--dry-run")[1])
    assert (plan["fps"], plan["seed"]) == (6, 1)


def test_a_plugins_commands_and_subcommands_refuse_a_repeated_flag(cli, install):
    source = """
        from vcore.commands import group

        def greet(name: str = "", loud: bool = False, also: list[str] = []):
            print(name, loud, *also)

        words = group("Words.", greet)
        vcore_commands = hookimpl(lambda: [Component("greet", "hello:greet"), Component("words", "hello:words")])
    """
    install("hello", source)
    for command in (["greet"], ["words", "greet"]):
        assert cli(*command, "--name", "--name", "--also", "a", "--also", "b") == (0, "--name False a b\n", "")
        assert "--name takes one value, and was given 'a', 'b'" in cli(*command, "--name", "a", "--name", "b")[2]
        assert "--loud/--no-loud takes one value" in cli(*command, "--loud", "--no-loud")[2]


def test_each_seed_makes_a_video_from_one_load(run, loads):
    assert run("a ball", "--seed", 1, "--seed", 2, "-o", "one.mp4")[0] == 0
    assert {path.name: settings_of(path)["seed"] for path in files()} == {"one-1.mp4": 1, "one-2.mp4": 2}
    assert len(loads) == 1
    run("a ball", "--seed", 2, "-o", "alone.mp4")
    assert Path("alone.mp4").read_bytes() == Path("one-2.mp4").read_bytes()
    plans = json.loads(run("a ball", "--set", "seed=[3, 4]", "--seed", 5, "--dry-run")[1])
    assert [plan["output"] for plan in plans] == ["a-ball-3.mp4", "a-ball-4.mp4"]
    assert "one-2.mp4 already exists" in run("a ball", "--seed", 3, "--seed", 2, "-o", "one.mp4")[2]
    assert not Path("one-3.mp4").exists()


def test_each_seed_makes_a_video_of_each_row_that_has_none_of_its_own(run):
    Path("shots.csv").write_text("prompt,seed\na ball,\na cube,7\n")
    run("--prompts", "shots.csv", "--seed", 1)
    assert "skipping 2 of 3" in run("--prompts", "shots.csv", "--seed", 1, "--seed", 2)[2]
    made = sorted((plan["prompt"], plan["seed"]) for plan in map(settings_of, files("outputs")))
    assert made == [("a ball", 1), ("a ball", 2), ("a cube", 7)]


@pytest.mark.parametrize("flags", [[], ["--format", "gif"], ["--num-frames", 1]], ids=["mp4", "gif", "png"])
def test_only_a_rows_whole_video_counts_as_finished(run, flags):
    Path("shots.txt").write_text("a ball\na cube")
    command = "--prompts", "shots.txt", "--seed", 0, *flags
    run(*command)
    ball, cube = files("outputs")
    whole = ball.read_bytes()

    def finished():
        return [plan["finished"] for plan in json.loads(run(*command, "--dry-run")[1])]

    assert finished() == [True, True]
    for damaged in (b"", whole[:20], whole[: len(whole) // 2], whole[:-1], cube.read_bytes(), b"mine"):
        ball.write_bytes(damaged)
        assert finished() == [False, True]

    assert "It is kept" in run(*command)[2]
    [again] = set(files("outputs")) - {ball, cube}
    assert (ball.read_bytes(), again.read_bytes(), finished()) == (b"mine", whole, [True, True])
    again.write_bytes(b"")
    run(*command)
    assert (ball.read_bytes(), again.read_bytes(), len(files("outputs"))) == (b"mine", whole, 3)


def test_a_changed_image_makes_another_video(run, tiny):
    Path("shots.csv").write_text("prompt,image\na ball,first.png")
    names = set()
    for size, colour in (((48, 32), "red"), ((48, 32), "blue"), ((32, 48), "blue")):
        Image.new("RGB", size, colour).save("first.png")
        names.add(json.loads(run("-m", tiny("i2v"), "--prompts", "shots.csv", "--dry-run")[1])[0]["output"])
    assert len(names) == 3


def test_an_unknown_command_gets_a_suggestion(cli):
    assert "Did you mean 'run'?" in cli("rnu")[2]
    assert all("as in: vcore run" in cli(word)[2] for word in ("generate", "a red ball"))


def test_the_folder_above_a_checkpoint_gets_a_suggestion(cli, checkpoint):
    assert f"Did you mean {checkpoint}?" in cli("run", "a ball", "-m", checkpoint.parent)[2]


def test_the_help_begins_with_run(cli):
    assert "Commands:\n  run " in cli("help")[1]


def test_a_prompts_file_loads_once_writes_a_file_a_row_and_resumes(run, loads):
    rows = ["prompt,seed,num_frames", "a ball,,", "a ball,,", "a cube,4,9"]
    Path("shots.csv").write_text("\n".join(rows))
    assert run("--prompts", "shots.csv")[0] == 0
    first, second, third = files("outputs")
    assert len(loads) == 1
    assert settings_of(first)["seed"] != settings_of(second)["seed"]
    assert (settings_of(third)["seed"], settings_of(third)["num_frames"]) == (4, 9)

    assert "skipping 3 of 3" in run("--prompts", "shots.csv")[2]
    assert len(loads) == 1
    second.unlink()
    Path("shots.csv").write_text("\n".join([rows[0], "a new one,,", *rows[1:]]))
    _, out, err = run("--prompts", "shots.csv")
    assert "skipping 2 of 4" in err and len(out.splitlines()) == 2
    assert len(run("--prompts", "shots.csv", "--guidance-scale", 2)[1].splitlines()) == 4


def test_finished_rows_belong_to_the_weights_and_not_to_their_folders_name(run, checkpoint):
    Path("shots.txt").write_text("a ball")
    assert "use --prompts" in run("shots.txt")[2]
    flags = "--prompts", "shots.txt", "-o", "cfg5.0"
    run(*flags)
    assert "skipping 1 of 1" in run(*flags, "-m", checkpoint)[2]
    shard = next(checkpoint.glob("transformer/*.safetensors"))
    data = bytearray(shard.read_bytes())
    data[len(data) * 2 // 3 & ~3] ^= 1
    shard.write_bytes(data)
    run(*flags, "-m", checkpoint)
    assert len(files("cfg5.0")) == 2


def test_every_bad_row_is_named_before_any_runs(run, loads):
    Path("shots.jsonl").write_text('"fine"\n{"prompt": "a", "height": 40}\n{"prompt": "b", "seed": "x"}')
    code, _, err = run("--prompts", "shots.jsonl")
    assert (code, loads) == (1, [])
    assert re.search(r"(?s)line 2: .*height.*line 3: .*seed", err)


def test_rows_find_images_beside_their_file(cli, tiny):
    Path("set").mkdir()
    picture().save("set/first.png")
    Path("set/shots.json").write_text('{"data": [{"caption": "a ball", "image_path": "first.png"}]}')
    assert cli("run", "-m", tiny("i2v"), "--prompts", "set/shots.json", *SMALL_FLAGS)[0] == 0
    assert len(files("outputs")) == 1


def test_compare(run, cli):
    for seed in (0, 1):
        run("a ball", "--seed", seed, "-o", f"{seed}.mp4")
    assert cli("compare", "0.mp4", "0.mp4")[1] == "PSNR inf dB, SSIM 1.0000, 5 frames\n"
    result = json.loads(cli("compare", "0.mp4", "1.mp4", "--json")[1])
    assert 3 < result["psnr"] < 30 and result["ssim"] < 0.9
    Path("text.mp4").write_text("hello")
    assert "cannot read text.mp4" in cli("compare", "0.mp4", "text.mp4")[2]


def test_doctor_tries_the_kernels_and_reports_a_broken_plugin(cli, install):
    code, out, err = cli("doctor")
    assert (code, err) == (0, ""), out
    assert re.search(r"(?s)torch +2\..*attention dense +works.*fused layers +.*H.264 encoding +works", out)
    install("broken", "import absent")
    code, out, _ = cli("doctor")
    assert code == 1 and "No module named 'absent'" in out


def command_that_hears(number, log, arguments):
    # A background job inherits SIG_IGN.
    signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    main(list(map(str, arguments)))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_no_partial_file(tiny, tmp_path, number):
    out, log = tmp_path / "out", tmp_path / "log"
    arguments = ["run", "a ball", "-m", tiny(), *SMALL_FLAGS, "--set", "num_frames=4097", "--set", "steps=1", "-o", out]
    process = CONTEXT.Process(target=command_that_hears, args=(number, log, arguments), daemon=True)
    process.start()
    while not files(out):
        assert process.is_alive(), log.read_text()
        time.sleep(0.01)
    os.kill(process.pid, number)
    process.join()
    assert (process.exitcode, files(out)) == (128 + number, [])
    assert "Traceback" not in log.read_text()


@pytest.mark.parametrize("argument", ["plugins", "--help", "--version"])
def test_a_reader_that_leaves_early_gets_no_traceback(argument):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "vcore", argument], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


needs_a_full_disk = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")


@needs_a_full_disk
@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("command", ["plugins", "--version", "run --help", "chatter"])
def test_a_full_disk_under_stdout_gets_one_message(install, tmp_path, command, unbuffered):
    install(
        "loud", 'def chatter(): print("a")\nvcore_commands = hookimpl(lambda: [Component("chatter", "loud:chatter")])'
    )
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "site"), "PYTHONUNBUFFERED": unbuffered}
    with Path("/dev/full").open("w") as full:
        arguments = [sys.executable, "-m", "vcore", *command.split()]
        done = subprocess.run(arguments, stdout=full, stderr=subprocess.PIPE, env=env, text=True)
        assert done.returncode == subprocess.run(arguments, stdout=full, stderr=full, env=env).returncode == 1
    assert re.fullmatch(r"error: cannot write (to stdout|the output): No space left on device\n", done.stderr)


@needs_a_full_disk
@pytest.mark.parametrize(("stream", "code", "made"), [("stdout", 1, 1), ("stderr", 0, 2)])
def test_a_full_log_loses_no_video(run, monkeypatch, stream, code, made):
    Path("shots.txt").write_text("# a ball\na cube")
    monkeypatch.setattr("vcore.cli.progress.SECONDS_BETWEEN_LINES", -1)
    with Path("/dev/full").open("w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, stream, full)
        assert run("--prompts", "shots.txt")[0] == code
    assert f"skipping {made} of 2" in run("--prompts", "shots.txt")[2]
