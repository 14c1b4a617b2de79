"""Which settings a training run uses. The others are refused if named, and never recorded."""

from collections.abc import Collection

from sbmtl_jax.config import SHIPPED_MODELS, STAGES, TrainConfig, flat_settings
from sbmtl_jax.errors import InputError
from sbmtl_jax.method.pipeline import Pipeline

# These make a pipeline, so a model that is given has settled them.
SHAPING = ("method", "depths", "width", "adapted_blocks", "encoders")
INNER_LOOP = ("inner_optimizer", "inner_learning_rate", "block_share")
_OF_A_STAGE = {
    **{f"{stage}_steps": stage for stage in STAGES},
    **{"batch_size": "supervised", "warm_start": "episodic", "head_episodes": "head"},
    "second_order": "meta",
}


def idle_settings(
    config: TrainConfig, pipeline: Pipeline, stages: Collection[str], model_given: bool
) -> dict[str, str]:
    """Returns each setting that would do nothing, with the reason."""
    idle = {
        name: f"without the {stage} stage"
        for name, stage in _OF_A_STAGE.items()
        if stage not in stages
    }

    def add(reason: str, *names: str) -> None:
        idle.update(dict.fromkeys(names, reason))

    if not model_given and config.method != "sbmtl":
        add(f"with --method={config.method}", "adapted_blocks", *INNER_LOOP)
        if config.method in SHIPPED_MODELS:
            add(f"with --method={config.method}, whose encoders are pretrained", "depths", "width")
    elif not model_given and config.encoders:
        add("with --encoders", "depths", "width")
    if not pipeline.fine_tunes:
        add("for a model with no fine-tuning", "inner_epochs", "second_order", *INNER_LOOP)
    elif not {"meta", "head", "rates"} & set(stages):
        add("without the meta or head stage", "inner_epochs")
    if set(stages) == {"supervised"}:
        add("in the supervised stage", "grouping")
    if not config.validation_episodes:
        add("with --validation_episodes=0", "validations", "validation_data")
        fixed_episodes = {"episodic", "meta", "head" if pipeline.head.fixed_ways else "meta"}
        if not fixed_episodes & set(stages):
            add("in these stages with no validation", "query_mix", "dirichlet_alpha")
    return idle


def changed_settings(config: TrainConfig) -> list[str]:
    usual = flat_settings(TrainConfig())
    return [name for name, value in flat_settings(config).items() if value != usual[name]]


def refuse_idle(idle: dict[str, str], named: Collection[str]) -> None:
    if found := [name for name in named if name in idle]:
        others = f", and {', '.join(f'--{name}' for name in found[1:])} too" if found[1:] else ""
        raise InputError(f"--{found[0]} does nothing {idle[found[0]]}; drop it{others}.")
