"""Plans a set, writes the shards that it lacks, and reports."""

import itertools
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from vcore import Pipeline
from vcore.commands import counting, say
from vcore.errors import OutOfMemory, VcoreError
from vcore.files import user_path
from vcore.parallel.groups import Group
from vcore.trainable import Trainable
from vcore_train.data.identity import identities
from vcore_train.data.manifest import Manifest
from vcore_train.encoders import checked_parts, load_encoders
from vcore_train.locks import locked
from vcore_train.prepare import assets, trajectories
from vcore_train.prepare.actions import with_actions
from vcore_train.prepare.digests import sources_digest, tokenizers_digest
from vcore_train.prepare.encoding import Encoder
from vcore_train.prepare.folder import SKIPPED, finish, read_notes
from vcore_train.prepare.layouts import list_inputs
from vcore_train.prepare.replacing import put_in_place
from vcore_train.prepare.report import report, summary
from vcore_train.prepare.resuming import Work, find_work
from vcore_train.prepare.sizes import Sizes
from vcore_train.prepare.sources import Input, triggered

# A kill loses at most one shard's work, so shards are small until there would be too many files.
CLIPS_A_SHARD, PROMPTS_A_SHARD, TRAJECTORIES_A_SHARD, MAX_SHARDS = 16, 128, 4, 4096
_SIZE, _FOR_CLIPS = ("height", "width", "num_frames"), ("buckets", "min_frames", "fps", "clips")


def _pipeline(given: Mapping[str, Any]) -> Pipeline:
    pairs = [option.partition("=") for option in given["model_option"] or ()]
    for name, equals, _ in pairs:
        if not equals:
            raise VcoreError(f"--model-option takes NAME=VALUE, not {name!r}")
    keywords = {name: given[name] for name in ("model", "device", "dtype", "preset")}
    return Pipeline(**keywords, num_gpus=1, model_options={name.strip(): value for name, _, value in pairs})


def _listed(source: Path, given: Mapping[str, Any], trainable: Trainable, text_only: bool) -> list[Input]:
    trigger, captioned = (given["trigger"] or "").strip(), bool(trainable.text_parts)
    if given["trigger"] is not None and not (trigger and captioned):
        raise VcoreError(
            "--trigger needs a word" if captioned else "this model reads no captions, so leave out --trigger"
        )
    caption = (given["caption"] or "").strip() or trigger
    listed = list_inputs(source, caption, given["caption_column"], text_only, captioned, trainable.asset_suffixes)
    listed = [triggered(item, trigger) for item in listed] if trigger else listed
    listed = assets.checked(listed, given, trainable) if trainable.asset_suffixes else listed
    return with_actions(listed) if trainable.takes_actions else [replace(item, actions=None) for item in listed]


def _task(pipe: Pipeline, given: Mapping[str, Any], with_clips: bool, takes_actions: bool) -> str:
    takes_image, name = "always" if takes_actions else pipe.model.takes_image, pipe.checkpoint.name
    if given["i2v"] and takes_image == "never":
        raise VcoreError(f"{name} makes video from text alone, so leave out --i2v")
    for flag in () if given["trajectories"] else trajectories.FLAGS:
        if given[flag] is not None:
            raise VcoreError(f"--{flag.replace('_', '-')} goes with --trajectories")
    if with_clips:
        return "i2v" if given["i2v"] or takes_image == "always" else "t2v"
    if takes_image == "always":
        raise VcoreError(f"{name} needs a first frame, so it cannot train on prompts alone")
    unused, why = (
        (_FOR_CLIPS, "trajectories are not cut from videos")
        if given["trajectories"]
        else (_SIZE + _FOR_CLIPS, "prompts alone have no frames")
    )
    if flags := [flag for flag in unused if given[flag] is not None] or (["i2v"] if given["i2v"] else []):
        raise VcoreError(f"{why}, so leave out --{flags[0].replace('_', '-')}")
    return "trajectories" if given["trajectories"] else "text"


def _inputs_a_shard(sizes: Sizes | None, teacher: trajectories.Teacher | None, inputs: int) -> int:
    if teacher:
        usual = max(teacher.batch, TRAJECTORIES_A_SHARD)
    else:
        usual = CLIPS_A_SHARD // sizes.clips if sizes else PROMPTS_A_SHARD
    return max(usual, -(-inputs // MAX_SHARDS))


@contextmanager
def _saying_what_is_kept() -> Iterator[None]:
    advice = "The finished shards are kept, so run the same command again to resume"
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        with suppress(OSError, VcoreError):  # The terminal may be gone.
            say(f"stopped. {advice}")
        raise
    except VcoreError as error:
        if isinstance(error.__cause__, OSError):
            raise VcoreError(f"{error}. {advice}") from error
        raise


def run(given: Mapping[str, Any], world: Group) -> None:
    source, folder = user_path(given["source"]), user_path(given["output"])
    pipe = _pipeline(given)
    trainable, runtime = pipe.model.trainable(), pipe.runtime
    # The trajectory of a model that takes actions starts from a clip's first frame, and follows its actions.
    text_only = given["text_only"] or (given["trajectories"] and not trainable.takes_actions)
    listed = _listed(source, given, trainable, text_only)
    skips = [(item.id, item.problem) for item in listed if item.problem]
    if not (inputs := [item for item in listed if not item.problem]):
        raise VcoreError(f"nothing in {source} can be used{summary(skips)}" if skips else f"{source} holds no inputs")
    if len({item.file is None for item in inputs}) > 1:
        raise VcoreError(f"{source} mixes clips with prompts alone. Make a set of each; training takes several")

    task = _task(pipe, given, inputs[0].file is not None, trainable.takes_actions)
    if trainable.asset_suffixes:
        sizes: Sizes | None = assets.size_of(pipe, given)
    else:
        sizes = Sizes.choose(pipe, given, task == "i2v") if inputs[0].file else None
    teacher = trajectories.Teacher(pipe, trainable, given) if given["trajectories"] else None
    parts = [*trainable.text_parts, *(trainable.video_parts if sizes or teacher else ())]
    parts += trainable.image_parts if task == "i2v" else ()
    # The sampler has no bearing on a set, and a distilled model's differs from its base's.
    options = pipe.model.options.model_dump(mode="json", exclude_defaults=True, exclude={"sampler"})
    settings = {"task": task, "dtype": str(runtime.dtype).removeprefix("torch."), "model_options": options}
    settings |= asdict(sizes) if sizes else {}
    sources = sources_digest(inputs)

    def plan() -> Work:
        if teacher:
            pipe.check_files()  # Its fingerprint is of the files.
        checkpoint = pipe.checkpoint
        files = {"tokenizers": tokenizers_digest(checked_parts(trainable, runtime, parts).values(), checkpoint)}
        manifest = Manifest(
            model=checkpoint.describe()["model"],
            encoders=identities(trainable, runtime, parts),
            settings=json.loads(json.dumps(settings | files | (teacher.settings() if teacher else {}))),
            sources=sources,
            inputs_per_shard=_inputs_a_shard(sizes, teacher, len(inputs)),
        )
        put_in_place(folder)
        return find_work(folder, manifest, inputs, trainable, given["overwrite"])

    with locked(folder) if world.first else nullcontext():
        if len({*world.collect(sources)}) > 1:
            raise VcoreError(f"the ranks do not all see the same files in {source}")
        work = world.by_first(plan)
        manifest, notes = work.manifest, dict(work.done)
        step = manifest.inputs_per_shard
        shards = {start // step: inputs[start : start + step] for start in range(0, len(inputs), step)}
        missing = [number for number in shards if number not in notes]
        done = sum(len(shards[number]) for number in notes)
        if notes:
            say(f"resuming after {done:,} of {len(inputs):,} inputs" if missing else "the set is already complete")
        if missing:
            try:
                encoders = teacher.encoders if teacher else load_encoders(trainable, runtime, parts)
            except torch.OutOfMemoryError:
                raise OutOfMemory(f"the encoders do not fit in the free memory of {runtime.device}") from None
            encoder = Encoder(trainable, encoders, sizes, task == "i2v", teacher)
            manifest = manifest.model_copy(update={"shards": None})
            world.by_first(work.begin)
            own = {number: shards[number] for number in missing[world.rank :: world.size]}
            with _saying_what_is_kept(), counting("prepare", len(inputs)) as progress:
                # The first rank takes its own pace for that of all.
                counts = (min(count, len(inputs)) for count in itertools.count(done + world.size, world.size))
                for written in world.collect(encoder.write(work.folder, manifest, own, lambda: progress(next(counts)))):
                    notes |= written
        if not world.first:
            return
        if world.size > 1 and not all(read_notes(work.folder, number, manifest.stamp) for number in missing):
            raise VcoreError(f"{folder} must be on a file system that all the machines share")
        skips += [skip for number in shards for skip in notes[number].skips]
        if manifest.shards is None or manifest.skipped != len(skips):
            with _saying_what_is_kept():
                manifest = finish(work.folder, manifest, [notes[number] for number in shards], skips)
        if not manifest.sizes:
            kept = "" if work.folder == folder else f", so the set in {folder} stays"
            reasons = f"{work.folder / SKIPPED} has every reason{summary(skips)}"
            raise VcoreError(f"nothing in {source} could be used{kept}. {reasons}")
        if work.folder != folder:
            put_in_place(folder)
    report(folder, manifest, skips)
