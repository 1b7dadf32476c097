"""The core's own components, registered as any plugin's are."""

from vcore.plugins import Component, hookimpl

VCORE_API = 1


@hookimpl
def vcore_attention_backends() -> list[Component]:
    return [Component("dense", "vcore.dense:Dense", "Exact attention on the fastest kernel for the device")]


@hookimpl
def vcore_samplers() -> list[Component]:
    return [
        Component("scheduler", "vcore.sampling.schedulers:Scheduler", "The checkpoint's own diffusers scheduler"),
        Component("euler", "vcore.sampling.sampler:Euler", "First order"),
        Component("unipc", "vcore.sampling.schedulers:UniPC", "Second order, with a corrector"),
        Component("dpm++", "vcore.sampling.schedulers:DPMSolver", "DPM-Solver++ 2M"),
        Component("lcm", "vcore.sampling.sampler:LCM", "Predicts the clean latents, and adds fresh noise"),
        Component("dmd", "vcore.few_steps:DMD", "The same at a distilled model's own timesteps"),
    ]


@hookimpl
def vcore_guidance() -> list[Component]:
    return [
        Component("cfg", "vcore.sampling.guidance:Guidance", "Classifier-free guidance"),
        Component("cfg-zero-star", "vcore.sampling.guiders:CFGZeroStar", "A fitted negative, and a still first step"),
        Component("apg", "vcore.sampling.guiders:APG", "Projected guidance, which saturates less"),
        Component("skip-layer", "vcore.sampling.guiders:SkipLayer", "Also steers away from a pass without a layer"),
        Component("nag", "vcore.sampling.guiders:NAG", "A negative prompt in one pass, for few-step models"),
    ]


@hookimpl
def vcore_validators() -> list[Component]:
    return [
        Component("limits", "vcore.validator:Limits", "Refuses absurd sizes"),
        Component("finite", "vcore.validator:Finite", "Stops at NaN or infinity"),
    ]


@hookimpl
def vcore_commands() -> list[Component]:
    return [
        Component("run", "vcore.cli.run:run", "Generate video from a prompt"),
        Component("decode", "vcore.cli.decode:decode", "Make a video from saved latents"),
        Component("lora", "vcore.cli.lora:lora", "Convert a LoRA between dialects"),
        Component("plugins", "vcore.cli.plugins:plugins", "List installed plugins"),
        Component("doctor", "vcore.cli.doctor:doctor", "Check versions, devices and kernels"),
        Component("compare", "vcore.cli.compare:compare", "Measure PSNR and SSIM between two videos"),
    ]
