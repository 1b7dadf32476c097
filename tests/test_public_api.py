"""What a module lists in `__all__` is supported for good, so a change to it must be deliberate."""

import ast
import functools
import graphlib
import importlib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PUBLIC = """
vcore: Cancelled Lora OutOfMemory Pipeline Stream VcoreError Video load
vcore.attention: Attention AttentionBackend Blocks CachedPass Call Case Geometry KVCache Plan QKNorm SelfAttention
    make_backend run_blocks
vcore.checkpoint: Checkpoint Layout
vcore.commands: CONFIG_VERSION Flags beside counting denoise first_party_packages flag gather group identity on_ranks
    prepare provider read_config read_records requests_for say setting_name show
vcore.configs: Config build_from
vcore.decoding: ALONE Decode Decoder Share encoding_convolutions exact_convolutions to_uint8
vcore.dense: Dense DenseOptions dense_attention
vcore.digests: file_digest file_digests
vcore.embeddings: pair_order rope_table side_by_side timestep_features
vcore.errors: Cancelled CheckFailed OutOfMemory Problem VcoreError listing suggest
vcore.few_steps: DMD FewStepRequest StepsOptions Timesteps few_step_settings nearest_level
vcore.files: LFS_ADVICE LFS_POINTER atomic_folder atomic_write cache_folder check_version check_writable read_json
    read_text user_path
vcore.flow: FlowModel FlowOptions VAEOptions
vcore.hopper: Kernel attend_resources available by_token compile_kernel tensor_map token_source
vcore.latents: VIDEO ByStream Latents Sigmas shift_sigma
vcore.layers: AddNorm CrossAttention FeedForward Fusable Gate HeadNorm PerHeadNorm fuse
vcore.live: Live
vcore.lora: Lora trained_for
vcore.lora.changes: changes_to
vcore.media.clips: crop_to resample
vcore.media.image: is_still read_image
vcore.media.inputs: Clip
vcore.media.metrics: Similarity similarity
vcore.media.product: PRODUCT Product
vcore.media.read: Frame open_video read_frames timed_frames turns upright
vcore.media.sound: Sound soundtrack
vcore.media.truncation: is_truncated
vcore.media.write: Encoding write_video
vcore.memory: HostMemory Offloaded Packs footprint gib host_room limited overhead packer parse_size room
vcore.model: Model Preset SizeRule
vcore.namemap: NameMap Piece Rule
vcore.options: Configurable Options
vcore.overrides: Key leaves override
vcore.parallel: rank world_size
vcore.parallel.cuts: Cut cut_of with_cut
vcore.parallel.groups: ALONE Group make_groups make_mesh
vcore.parallel.sharding: join_shards shard
vcore.parallel.tensor: Colwise Features Heads Rowwise SpanningNorm Style TensorParallel TensorPlan decoder_plan
    feed_forward
vcore.parts: DiT Files Part Weights
vcore.pipeline: LoadOptions Pipeline RequestPlan load
vcore.plugins: API_VERSION Component NamedCheckpoint hookimpl
vcore.replay: Replay
vcore.request: Media Request Scale at_step falling listed
vcore.runtime: Runtime choose_dtype triton_obstacle
vcore.sampling: NEGATIVE POSITIVE TEXT Branch Denoise Denoiser EncodeText EncodeVideo Guidance Noise Prompts Sampler
    Step StepCache Velocity draw_by_frame draw_noise guide guided latents_field make_scheduler relative_change
    scheduler_shift shift_sigma to_pixels
vcore.stage: FRAMES LATENTS NOISE SOUND Field Format Frames Progress Run Stage State Wrapper insert replace
vcore.tensorfile: FLOATS NUMBERS Packing StoredTensor read_header read_headers read_metadata
vcore.testing: check_backend check_cache check_guidance check_method check_model check_sampler check_stage
    check_transform check_validator masked_attention
vcore.tokens: read_tokenizer token_batch
vcore.trainable: LATENT STATES STATE_TIMESTEPS THUMBNAILS AttentionFor Causality Encoders Row Shapes Trainable
    expect_shapes
vcore.training: Batch CausalNetwork Loss Network PartNetwork Role Rollout Simulated StepwiseBackend Task TrainingMethod
    make_method make_simulated noise_level shifted
vcore.transform: Adaptable Change Transform load_transformed make_transform merged
vcore.validator: Validator
vcore.video: Stream Video
vcore.weights: check_tensors load_weights read_tensor tensors_of write_tensors
vcore_attn_sta: sliding_tile_attention
vcore_attn_vsa: video_sparse_attention
vcore_block_sparse: KernelChoice Tiling block_sparse_attention check_inputs choose_kernel kernel_name obstacle
    pool_tiles routed_attention three_sizes tile_inputs tile_video top_tiles with_text
vcore_block_sparse.int8: Int8Cache Precision dense_int8 fast_options int8_kernel int8_obstacle quantised
vcore_demo: DECODER FOLDER
vcore_demo.game: KEYS World obeyed
vcore_demo.judge: judge
vcore_demo.scenes: Scene render
vcore_enhance.taehv.decoder: TinyDecoder
vcore_enhance.taehv.files: read_decoder write_random
vcore_enhance.taehv.layout: Layout
vcore_enhance.taehv.naive: NaiveDecoder
vcore_enhance.taehv.stage: TinyDecode TinyDecodeOptions
vcore_wan.causal.stages: WanLive causal_stages
"""


@functools.cache
def modules():
    """The syntax tree of every module in the core, the plugins and the examples."""
    found = {}
    for source in (ROOT / "core/src", *ROOT.glob("plugins/*/src"), *ROOT.glob("examples/*/src")):
        for file in source.rglob("*.py"):
            name = ".".join(file.relative_to(source).with_suffix("").parts).removesuffix(".__init__")
            found[name] = ast.parse(file.read_text("utf-8"))
    return found


def pinned():
    rows = (line.split() for line in PUBLIC.replace("\n    ", " ").strip().split("\n"))
    return {module.removesuffix(":"): set(names) for module, *names in rows}


def test_every_list_of_public_names_is_pinned():
    listed = {}
    for module, tree in modules().items():
        for node in tree.body:
            if isinstance(node, ast.Assign | ast.AnnAssign) and ast.unparse(node).startswith("__all__"):
                listed[module] = set(ast.literal_eval(node.value))
    assert {module: names for module, names in listed.items() if names} == pinned()
    for module, names in pinned().items():
        assert not [name for name in names if not hasattr(importlib.import_module(module), name)]


def taken(tree):
    """Each name that a tree takes from one of our modules, after that module's."""
    aliases = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            aliases |= {alias.asname or alias.name: alias.name for alias in node.names if alias.name in modules()}
        for alias in node.names if isinstance(node, ast.ImportFrom) and node.module in modules() else ():
            if f"{node.module}.{alias.name}" in modules():
                aliases[alias.asname or alias.name] = f"{node.module}.{alias.name}"
            else:
                yield node.module, alias.name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and (module := aliases.get(ast.unparse(node.value))):
            yield module, node.attr


def test_plugins_take_only_public_names_from_other_packages():
    trees, public = {name: tree for name, tree in modules().items() if name.startswith("vcore_")}, pinned()
    private = [
        f"{user} takes {module}.{name}"
        for user, tree in trees.items()
        for module, name in taken(tree)
        if module.partition(".")[0] != user.partition(".")[0] and name not in public.get(module, ())
    ]
    assert not private


def test_no_module_imports_itself_by_way_of_others():
    """Imports inside functions count too. Those that only name types do not."""

    def imports(node):
        if isinstance(node, ast.ImportFrom):
            yield from (full if (full := f"{node.module}.{x.name}") in modules() else node.module for x in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            for child in ast.iter_child_nodes(node):
                yield from imports(child)

    graph = {name: set(imports(tree)) & modules().keys() for name, tree in modules().items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)
