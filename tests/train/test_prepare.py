import errno
import io
import json
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import vcore
from tests.helpers import edit_json, error
from tests.train.sets import SIZE_FLAGS, noise, open_set, skipped, write_clip, write_folder
from vcore.errors import VcoreError
from vcore_train.data import checksums
from vcore_train.locks import locked
from vcore_train.prepare import encoding, replacing, run
from vcore_wan.training import WanTrainable

SET = Path("set")
forks = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")


@pytest.fixture
def prepare(cli, tiny):
    """Prepares `clips` as `set`, and returns stderr. With `fails`, that must be in the error."""

    def call(*flags, model=None, source="clips", sizes=SIZE_FLAGS, fails=None):
        usual = [word for pair in zip(sizes[::2], sizes[1::2], strict=True) if pair[0] not in flags for word in pair]
        code, _, messages = cli("prepare", source, "-m", model or tiny(), "-o", SET, *usual, *flags)
        assert code == (1 if fails else 0), messages
        assert (fails or "") in messages
        return messages

    write_folder(Path("clips"))
    return call


def pixels_of(frames):
    return torch.from_numpy(frames).permute(3, 0, 1, 2)[None] / 127.5 - 1


def state(folder=SET):
    return {file.name: (file.stat().st_mtime_ns, file.read_bytes()) for file in folder.iterdir() if file.is_file()}


def rows():
    return [row for shard in sorted(SET.glob("*.parquet")) for row in pq.read_table(shard).to_pylist()]


def forked(work):
    """The exit code of `work` in a process that shares this one's imports."""
    child = multiprocessing.get_context("fork").Process(target=lambda: (torch.set_num_threads(1), work()), daemon=True)
    child.start()
    child.join(120)
    return child.exitcode


@torch.no_grad()
@pytest.mark.parametrize("variant", ["t2v", "i2v", "ti2v"])
def test_wan_rows_equal_diffusers(prepare, tiny, variant):
    from diffusers import DiffusionPipeline

    width = 32 if variant == "ti2v" else 48
    prepare("--width", width, *(["--i2v"] if variant == "ti2v" else []), model=tiny(variant))
    row = open_set(tiny(variant), SET).row(1)
    frames = noise(seed=1)[:, :, 24 - width // 2 : 24 + width // 2]
    pipe, pixels = DiffusionPipeline.from_pretrained(tiny(variant)), pixels_of(frames)
    text = pipe.encode_prompt("a red ball bouncing", do_classifier_free_guidance=False)[0][0]
    expected = {"vae_latent": pipe.vae.encode(pixels).latent_dist.mean[0], "text_embedding": text[text.ne(0).any(1)]}
    if variant == "i2v":
        _, condition = pipe.prepare_latents(pixels[:, :, 0], 1, 4, 32, 48, 5, torch.float32, "cpu")
        expected["first_frame_latent"] = condition[0, 4:]
        expected["clip_feature"] = pipe.encode_image(Image.fromarray(frames[0]), "cpu")[0]
    elif variant == "ti2v":
        mean, std = (torch.tensor(pipe.vae.config[f"latents_{x}"]).view(-1, 1, 1, 1) for x in ("mean", "std"))
        expected["first_frame_latent"] = (expected["vae_latent"][:, :1] - mean) / std
    assert (row.id, row.caption, row.tensors.keys()) == ("1.mkv", "a red ball bouncing", {*expected, "thumbnails"})
    assert max(error(row.tensors[name], expected[name]) for name in expected) < 1e-4


@torch.no_grad()
def test_hunyuan_rows_equal_diffusers(prepare, hunyuan, tiny):
    from diffusers import HunyuanVideoPipeline

    prepare(model=hunyuan)
    row, pipe = open_set(hunyuan, SET).row(0).tensors, HunyuanVideoPipeline.from_pretrained(hunyuan)
    text, pooled, mask = pipe.encode_prompt("a red ball")
    assert error(row["vae_latent"], pipe.vae.encode(pixels_of(noise())).latent_dist.mean[0]) < 1e-4
    assert error(row["text_embedding"], text[mask.bool()]) < 1e-4
    assert error(row["pooled_embedding"], pooled[0]) < 1e-4
    with pytest.raises(VcoreError, match=r"text encoder \(text_encoder\) had another .* VAE \(vae_encoder\)"):
        open_set(tiny(), SET)


def test_stepvideo_takes_whole_chunks_and_images(prepare, stepvideo):
    write_clip(Path("clips/0.mkv"), noise(20))
    Image.fromarray(noise()[0]).save("clips/2.png")
    prepare("--num-frames", 34, "--caption", "a ball", model=stepvideo)
    data, pipe = open_set(stepvideo, SET), vcore.Pipeline(stepvideo)
    sizes = [pipe.defaults(height=32, width=48, num_frames=frames) for frames in (17, 1)]
    assert data.shapes == [pipe.model.latent_shape(size)[1:] for size in sizes]
    assert data.row(1).tensors.keys() == {"vae_latent", "text_embedding", "clip_embedding", "thumbnails"}
    assert skipped(SET) == {"1.mkv": "too short: 5 frames at 16 fps, under 17 (--min-frames)"}


def test_buckets_lengths_and_skips(prepare, checkpoint):
    (checkpoint / "vcore.json").write_text('{"version": 1, "height": 32, "width": 64, "num_frames": 9, "fps": 8}')
    write_clip(Path("clips/0.mkv"), noise(40, 70, 36))
    write_clip(Path("clips/1.mkv"), noise(14, 36, 70))
    Image.fromarray(noise(1, 50, 50)[0]).save(os.fsdecode(b"clips/2\xff.png"))
    Path("clips/3.mp4").write_text("no video")
    Path("clips/4\x1b.mp4").touch()
    messages = prepare("--clips", 3, "--caption", "a ball", model=checkpoint, sizes=["--device", "cpu"])
    data = open_set(checkpoint, SET)
    assert [data.row(index).id for index in range(len(data))] == ["0.mkv", "0.mkv#2", "1.mkv", "2\\udcff.png"]
    assert (data.shapes, data.fps) == ([(4, 3, 8, 4), (4, 3, 8, 4), (4, 2, 4, 8), (4, 1, 6, 6)], 8)
    assert skipped(SET).keys() == {"3.mp4", "4\x1b.mp4"}
    assert "skipped 2" in messages
    assert "4\\x1b.mp4: the file is empty" in messages
    assert json.loads((SET / "vcore-set.json").read_text())["sizes"] == {"9x64x32": 2, "5x32x64": 1, "1x48x48": 1}
    assert pq.ParquetFile(SET / "shard-00000.parquet").num_row_groups == 4


def test_prompts_alone(prepare, tiny):
    Path("prompts.txt").write_text("a red ball\na blue ball\n")
    prepare(source="prompts.txt", fails="leave out --height")
    prepare(source="prompts.txt", sizes=[], model=tiny("i2v"), fails="needs a first frame")
    prepare(source="prompts.txt", sizes=["--device", "cpu"])
    data = open_set(tiny(), SET)
    assert (data.shapes, data.fps, data.row(1).caption) == ([None, None], None, "a blue ball")
    assert data.row(1).tensors.keys() == {"text_embedding"}


def test_mistakes_leave_nothing_behind(prepare):
    prepare("--height", 33, fails="a multiple of 16")
    prepare(sizes=["--height", 32], fails="--height and --width together")
    prepare("--height", 8000, fails="is too large")
    prepare("--min-frames", 6, fails="--min-frames must be")
    prepare("--clips", 0, fails="--clips must be")
    prepare("--i2v", fails="leave out --i2v")
    prepare("--caption-column", "x", fails="has none")
    prepare("--model-option", "vae_type=float32", fails="Did you mean 'vae_dtype'")
    prepare(source="gone", fails="does not exist")
    assert not SET.exists()
    with locked(SET):
        prepare(fails="another run")
    SET.mkdir()
    (SET / "shard-00000.parquet").write_text("mine")
    prepare("--overwrite", fails="holds other files")
    assert (SET / "shard-00000.parquet").read_text() == "mine"


def test_no_rows_is_an_error_that_can_be_mended(prepare, tiny):
    prepare("--num-frames", 33, fails="0.mkv and 1 more: too short")
    with pytest.raises(VcoreError, match="no training rows"):
        open_set(tiny(), SET)
    assert "2 rows" in prepare()


def test_reruns_never_mix(prepare, tiny):
    prepare()
    (SET / "notes.txt").write_text("mine")
    before, fingerprint = state(), open_set(tiny(), SET).fingerprint
    assert "already complete" in prepare(source=shutil.copytree("clips", "copy", copy_function=shutil.copy))
    prepare("--fps", 8, fails="fps was 16")
    prepare(model=tiny("euler"), fails="VAE (vae_encoder) had other weights")
    write_clip(Path("clips/0.mkv"), noise(seed=9))
    prepare(fails="the files or captions")
    assert state() == before
    prepare("--overwrite")
    assert (SET / "notes.txt").read_text() == "mine"
    assert open_set(tiny(), SET).fingerprint != fingerprint


@forks
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_killed_run_resumes(prepare, tiny, monkeypatch):
    write_folder(Path("clips"), 5)
    Path("clips/1.mkv").write_text("no video")
    monkeypatch.setattr(run, "CLIPS_A_SHARD", 2)
    calls, encode, fatal = [], WanTrainable.encode_video, [3]

    def counted(*arguments):
        calls.append(threading.current_thread())
        return os.kill(os.getpid(), signal.SIGKILL) if len(calls) in fatal else encode(*arguments)

    monkeypatch.setattr(WanTrainable, "encode_video", counted)
    assert forked(prepare) == -signal.SIGKILL
    assert list(SET.glob(".*.partial"))
    with pytest.raises(VcoreError, match="unfinished"):
        open_set(tiny(), SET)
    fatal.clear()
    assert "resuming after 2 of 5" in prepare()
    assert (len(calls), list(skipped(SET)), list(SET.glob(".*"))) == (3, ["1.mkv"], [])
    resumed = rows()
    monkeypatch.setattr(run, "CLIPS_A_SHARD", 16)
    prepare("--overwrite")
    assert (rows(), len(list(SET.glob("*.parquet")))) == (resumed, 1)


@forks
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_memory_stays_flat(prepare, monkeypatch):
    """Each input is 0.75 MiB decoded and 0.75 MiB encoded."""
    monkeypatch.setattr(WanTrainable, "encode_video", lambda self, pixels, _: pixels[:, :, ::2, ::2])
    Image.new("RGB", (512, 512), "red").save("a.bmp")

    def peak(count):
        def work():
            prepare("--height", 512, "--width", 512, "--overwrite", source="many.csv")
            Path("peak").write_text(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

        Path("many.csv").write_text("image,caption\n" + "a.bmp,a ball\n" * count)
        assert forked(work) == 0
        return int(Path("peak").read_text()) / 1024

    assert peak(100) - peak(10) < 35


def test_decoding_runs_ahead_and_stops():
    made, second = [], threading.Event()

    def items():
        for number in range(100):
            made.append(number)
            if number == 1:
                second.set()
            yield number

    taken = encoding.ahead(items())
    assert next(taken) == 0
    assert second.wait(30)
    taken.close()
    assert len(made) <= 4
    with pytest.raises(ZeroDivisionError):
        list(encoding.ahead(1 / number for number in (1, 0)))


def test_a_failing_encoder_stops_the_run(prepare, monkeypatch):
    monkeypatch.setattr(WanTrainable, "encode_video", lambda self, pixels, _: pixels * torch.nan)
    prepare(fails="the vae_latent of 0.mkv is not finite")
    assert list(state()) == ["vcore-set.json"]


def test_encoders_are_known_by_their_weights(prepare, tiny, tmp_path):
    prepare(model=tiny("i2v"))
    copy = shutil.copytree(tiny("i2v"), tmp_path / "other name")

    def change(folder, how):
        for file in (copy / folder).glob("*.safetensors"):
            save_file({name: how(x) if x.is_floating_point() else x for name, x in load_file(file).items()}, file)

    change("transformer", torch.zeros_like)
    for folder, dtype in {
        "vae": torch.bfloat16,
        "text_encoder": torch.float16,
        "image_encoder": torch.bfloat16,
    }.items():
        change(folder, lambda x, dtype=dtype: x.to(dtype))
    edit_json(copy / "vae/config.json", _diffusers_version="9", dropout=0.5)
    assert len(open_set(copy, SET)) == 2
    edit_json(copy / "vae/config.json", latents_mean=[0, 0, 0, 0])
    change("image_encoder", lambda x: x * 1.05)
    with pytest.raises(
        VcoreError, match=r": its image encoder \S+ had other weights; its VAE \S+ had another latents_"
    ):
        open_set(copy, SET)


def test_damage_to_a_set_is_found_and_mended(prepare, tiny, monkeypatch):
    monkeypatch.setattr(run, "CLIPS_A_SHARD", 1)
    prepare()
    first, second = sorted(SET.glob("*.parquet"))
    with pytest.raises(VcoreError, match="Name the set's folder"):
        open_set(tiny(), first)
    whole = second.read_bytes()
    shutil.copy(first, second)
    with pytest.raises(VcoreError, match="does not belong"):
        open_set(tiny(), SET)
    prepare()
    assert second.read_bytes() == whole
    chunks = pq.ParquetFile(second).metadata.row_group(0).to_dict()["columns"]
    middle = next(chunk["data_page_offset"] for chunk in chunks if chunk["path_in_schema"] == "vae_latent_bytes") + 300
    second.write_bytes(whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :])
    with pytest.raises(VcoreError, match=r"00001\.parquet is damaged"):
        open_set(tiny(), SET).row(1)
    edit_json(SET / "vcore-set.json", version=3)
    with pytest.raises(VcoreError, match="version 3"):
        open_set(tiny(), SET)


def test_help_imports_nothing_heavy():
    script = "import sys, vcore.cli; vcore.cli.main(['prepare', '--help']); assert not {'torch', 'av'} & {*sys.modules}"
    assert (
        "--num-frames"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.decode()
    )


def test_segments_omissions_and_truncation_reach_the_set(prepare, tiny):
    write_clip(Path("clips/long.mkv"), np.concatenate([noise(16, seed=7), noise(seed=1), noise(seed=8)]))
    whole = write_clip(Path("clips/cut.mkv"), noise(14)).read_bytes()
    Path("clips/cut.mkv").write_bytes(whole[: len(whole) // 2])
    table = "video,caption,start,end\n1.mkv,a,,\nlong.mkv,a,1,1.35\nlong.mkv,a,9,\ncut.mkv,a,,"
    Path("clips/metadata.csv").write_text(table)
    messages = prepare("--num-frames", 9)
    assert [row["id"] for row in rows()] == ["1.mkv", "long.mkv@1-1.35s", "cut.mkv"]
    assert rows()[0]["vae_latent_bytes"] == rows()[1]["vae_latent_bytes"]
    assert skipped(SET).keys() == {"0.mkv", "long.mkv@9-s", "the rest of cut.mkv"}
    assert "0.mkv: not named in metadata.csv" in messages
    assert "the rest of cut.mkv: it is truncated" in messages
    Path("clips/metadata.csv").write_text(table.replace("1.35", "1.4"))
    prepare("--num-frames", 9, fails="the files or captions")


def test_a_set_does_not_say_where_its_sources_and_model_lay(prepare, tiny, tmp_path):
    clips = Path("clips").absolute()
    (clips / "bad.mp4").write_text("no video")
    (clips / "bad.txt").write_bytes(b"caf\xe9")
    names = clips / "0.mkv", clips / "bad.mp4", tmp_path / "gone.mp4", "C:\\Users\\someone\\a.mp4"
    Path("list.csv").write_text("video,caption\n" + "".join(f"{name},a ball\n" for name in names))
    for source in (Path("list.csv").absolute(), clips):
        prepare("--overwrite", source=source)
        stored = repr([state(), rows()])
        assert not [word for word in (str(tmp_path.parent), str(tiny().parent), "someone") if word in stored]
    assert json.loads((SET / "vcore-set.json").read_text())["model"] == tiny().name


def test_one_changed_byte_of_a_source_or_a_tokenizer_is_seen(prepare, checkpoint):
    prepare(model=checkpoint)
    clip = Path("clips/0.mkv")
    whole, times = clip.read_bytes(), clip.stat()
    clip.write_bytes(whole[:6000] + bytes([whole[6000] ^ 1]) + whole[6001:])
    os.utime(clip, ns=(times.st_atime_ns, times.st_mtime_ns))
    prepare(model=checkpoint, fails="the files or captions")
    clip.write_bytes(whole)
    edit_json(checkpoint / "tokenizer/tokenizer_config.json", add_prefix_space=False)
    prepare(model=checkpoint, fails="the tokenizers' or image processor's files")


def change_weights(folder, how):
    for file in folder.glob("*.safetensors"):
        save_file({name: how(name, x.clone()) for name, x in load_file(file).items()}, file)


def nudge(name, x, by):
    """Moves one weight of the table of tokens."""
    if name == "shared.weight":
        x[0, 1] += by * x[0, 1].abs() + by
    return x


@pytest.mark.parametrize(
    ("prepared", "used", "by"),
    [
        (torch.float32, torch.float32, 1e-5),
        (torch.float32, torch.bfloat16, 0.02),
        (torch.bfloat16, torch.float32, 0.02),
        (torch.bfloat16, torch.bfloat16, 0.02),
        (torch.bfloat16, torch.float16, 10),
    ],
)
def test_one_changed_weight_is_seen_and_rounding_is_not(prepare, checkpoint, tmp_path, prepared, used, by):
    copy = shutil.copytree(checkpoint, tmp_path / "copy")
    change_weights(checkpoint / "text_encoder", lambda _, x: x.to(prepared))
    change_weights(copy / "text_encoder", lambda _, x: x.to(used))
    prepare(model=checkpoint)
    assert len(open_set(copy, SET)) == 2
    change_weights(copy / "text_encoder", lambda name, x: nudge(name, x, by))
    with pytest.raises(VcoreError, match=r"text encoder \S+ had other weights"):
        open_set(copy, SET)
    prepare(model=copy, fails="had other weights")


def test_other_shards_are_the_same_encoder_and_are_summarised_once(prepare, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("VCORE_CACHE_DIR", str(tmp_path / "cache"))
    prepare()
    folder = checkpoint / "text_encoder"
    tensors = {name: x.clone() for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}
    for file in folder.glob("*.safetensors*"):
        file.unlink()
    places = {name: f"{number % 3}.safetensors" for number, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: x for name, x in tensors.items() if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert len(open_set(checkpoint, SET)) == 2
    monkeypatch.delattr(checksums, "_summarise_tensor")
    assert len(open_set(checkpoint, SET)) == 2


@pytest.fixture
def interrupt(monkeypatch):
    """Gives each clip a shard, and calls a function before the second clip from now is encoded."""
    monkeypatch.setattr(run, "CLIPS_A_SHARD", 1)
    encode, waiting = WanTrainable.encode_video, []

    def encode_after(*arguments):
        if waiting:
            waiting.pop()()
        return encode(*arguments)

    monkeypatch.setattr(WanTrainable, "encode_video", encode_after)
    return lambda event: waiting.extend([event, lambda: None])


def fail():
    raise VcoreError("the device failed")


def test_overwrite_keeps_the_old_set_until_the_new_is_whole(prepare, tiny, interrupt):
    write_folder(Path("three"), 3)
    prepare(source="three")
    (SET / "shard-00009.parquet").write_text("mine")
    before = state()
    prepare("--overwrite", "--num-frames", 33, fails="so the set in set stays")
    interrupt(fail)
    prepare("--overwrite", fails="the device failed")
    assert (state(), len(open_set(tiny(), SET))) == (before, 3)
    assert "resuming after 1 of 2" in prepare("--overwrite")
    assert len(open_set(tiny(), SET)) == 2
    assert sorted(file.stem[-1] for file in SET.glob("shard-*")) == ["0", "1", "9"]
    assert not list(SET.glob(".*"))
    (SET / "shard-00009.parquet").rename(SET / "shard-00002.parquet")
    prepare("--overwrite", source="three", fails="shard-00002.parquet, which its set did not write")
    assert (SET / "shard-00002.parquet").read_text() == "mine"


def test_a_replacement_that_was_stopped_while_moving_is_completed(prepare, tiny, interrupt, monkeypatch):
    prepare()
    write_folder(Path("clips"), 3)
    with monkeypatch.context() as patch:
        patch.setattr(run, "put_in_place", lambda folder: None)
        prepare("--overwrite")
    (SET / replacing.REPLACEMENT / "shard-00000.parquet").replace(SET / "shard-00000.parquet")
    assert "already complete" in prepare()
    assert (len(open_set(tiny(), SET)), list(SET.glob(".*"))) == (3, [])


@forks
def test_a_hangup_keeps_the_finished_shards(cli, prepare, tiny, interrupt):
    interrupt(lambda: signal.raise_signal(signal.SIGHUP))
    handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup it would be ignored.
    code, _, messages = cli("prepare", "clips", "-m", tiny(), "-o", SET, *SIZE_FLAGS)
    signal.signal(signal.SIGHUP, handler)
    assert (code, messages.count("\n"), list(SET.glob(".*"))) == (128 + signal.SIGHUP, 1, [])
    assert "run the same command again" in messages
    assert "resuming after 1 of 2" in prepare()


@forks
def test_a_full_disk_is_one_message_and_keeps_the_finished_shards(prepare, interrupt, monkeypatch):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    monkeypatch.setattr(sys, "unraisablehook", (unraisable := []).append)
    interrupt(lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1])))
    try:
        messages = prepare(fails=f"shard-00001.parquet: {os.strerror(errno.EFBIG)}. The finished shards are kept")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (messages.count("\n"), unraisable, list(SET.glob(".*"))) == (1, [], [])
    assert "resuming after 1 of 2" in prepare()


def test_a_closed_pipe_loses_no_shard(cli, prepare, tiny, interrupt, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    monkeypatch.setattr("vcore.cli.progress.SECONDS_BETWEEN_LINES", -1)
    with io.TextIOWrapper(io.FileIO(writer, "w"), write_through=True) as pipe, monkeypatch.context() as patch:
        interrupt(lambda: patch.setattr(sys, "stderr", pipe))
        cli("prepare", "clips", "-m", tiny(), "-o", SET, *SIZE_FLAGS)
    assert "already complete" in prepare()
