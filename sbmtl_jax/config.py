"""The settings of the commands. Each field is a flag, and each class checks itself."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from sbmtl_jax.errors import InputError, check_choice

RESULTS_FORMAT = 1
MOST_CLASSES, MOST_SUPPORT_IMAGES = 1000, 10_000
MOST_EPISODES, MOST_STEPS, MOST_IMAGE_SIZE = 100_000, 10**9, 1024
SHIPPED_MODELS = ("base", "large", "small", "fast")
STAGES = ("supervised", "episodic", "meta", "head", "rates")
GROUPINGS = ("single", "by_label", "random")
PRECISIONS = ("auto", "float32", "bfloat16")
METHOD_HELP = "A method to run on the model's encoders, in place of its own."
ENCODERS_HELP = "Hub names, folders, files or trained models, in place of the model's encoders."
FROM_NOTHING = ("protonet", "protonet_fwt", "metaopt")
# The inner loop's rate and the blocks' share of it. experiments/meta_transfer.py chose the second.
PAPER_RATES, PRETRAINED_RATES = (0.01, 1.0), (0.0003, 0.33)

# One number, or the fewest and the most.
Count = int | tuple[int, int]


def bounds(count: Count) -> tuple[int, int]:
    return count if isinstance(count, tuple) else (count, count)


def spelt(count: Count) -> int | str:
    """As a flag gives it."""
    return "{}-{}".format(*count) if isinstance(count, tuple) else count


def setting(
    default: Any,
    help: str,
    *,
    choices: Sequence[str] = (),
    at_least: float | None = None,
    at_most: float = MOST_EPISODES,
) -> Any:
    """Declares a field with its help text and its valid values."""
    metadata = {"help": help, "choices": choices, "at_least": at_least, "at_most": at_most}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Settings:
    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is None or not field.metadata:
                continue
            choices, at_least = field.metadata["choices"], field.metadata["at_least"]
            for item in value if isinstance(value, tuple | list) else [value]:
                if choices:
                    check_choice(f"--{field.name}", item, choices)
                if at_least is not None and not item >= at_least:
                    raise InputError(f"--{field.name} is {item}; it must be at least {at_least}.")
                if at_least is not None and item > (at_most := field.metadata["at_most"]):
                    raise InputError(f"--{field.name} is {item}; the limit is {at_most:,}.")


def flat_settings(config: Any) -> dict:
    """A configuration by its flag names."""
    settings = dataclasses.asdict(config)
    episode = {name: spelt(value) for name, value in settings.pop("episode").items()}
    return episode | settings


@dataclasses.dataclass(frozen=True)
class EpisodeConfig(Settings):
    ways: Count = setting(5, "Classes in an episode, or a range such as 2-10.", at_least=2)
    shots: Count = setting(5, "Labelled images a class, or a range such as 1-20.", at_least=1)
    queries: int = setting(15, "Queries a class; an episode has ways × queries.", at_least=1)
    query_mix: str = setting(
        "balanced",
        "How the queries divide among the classes.",
        choices=("balanced", "dirichlet", "one_class", "single"),
    )
    dirichlet_alpha: float = setting(
        2.0,
        "Concentration of --query_mix=dirichlet; smaller is more skewed.",
        at_least=0.01,
        at_most=10**9,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("ways", "shots"):
            if isinstance(count := getattr(self, name), tuple | list):
                if len(count) != 2 or count[0] > count[1]:
                    raise InputError(f"--{name} is no range; give the fewest first, as in 2-10.")
                object.__setattr__(self, name, tuple(count) if count[0] < count[1] else count[0])

    @property
    def most_ways(self) -> int:
        return bounds(self.ways)[1]

    @property
    def most_shots(self) -> int:
        return bounds(self.shots)[1]

    @property
    def varies(self) -> bool:
        return (self.ways, self.shots) != (self.most_ways, self.most_shots)


@dataclasses.dataclass(frozen=True)
class LabelConfig(Settings):
    seed: int = setting(0, "Fixes every random choice.", at_least=0, at_most=2**32 - 1)
    precision: str = setting(
        "auto",
        "Of the encoders' products; auto is the fastest that the device has.",
        choices=PRECISIONS,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _RunConfig(LabelConfig):
    episode: EpisodeConfig = EpisodeConfig()
    grouping: str = setting(
        "single",
        "Queries in a graph of the paper's GNN: one; one of each true class, which READS QUERY "
        "LABELS; or as many at random.",
        choices=GROUPINGS,
    )
    inner_epochs: int | None = setting(
        None,
        "Epochs of the inner loop in this run, in place of the model's own and of any cap.",
        at_least=0,
        at_most=1000,
    )
    episodes_at_once: int | None = setting(
        None,
        "Episodes that a device runs together. Follows the hardware if unset.",
        at_least=1,
        at_most=4096,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.grouping != "single" and self.episode.query_mix != "balanced":
            raise InputError(
                f"--grouping={self.grouping} needs as many queries of each class; "
                f"drop it or --query_mix={self.episode.query_mix}."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateConfig(_RunConfig):
    episodes: int = setting(600, "Episodes to evaluate, in each data set.", at_least=1)
    episodes_from: str | None = setting(None, "An episodes.csv to run, in place of drawing any.")
    save_logits: bool = setting(False, "Also write logits.npz.")
    method: str | None = setting(None, METHOD_HELP)
    image_size: int | None = setting(
        None, "In pixels. The model's own if unset.", at_least=16, at_most=MOST_IMAGE_SIZE
    )
    augment: bool = setting(False, "Fine-tune on 17 augmented copies of each support image.")
    augmentation: str | None = setting(
        None,
        "The preset of --augment. The data set's own if unset.",
        choices=("default", "cropdisease", "chestx"),
    )
    clean_copies: int = setting(
        1, "Copies of each support image in an inner epoch.", at_least=1, at_most=100
    )
    transductive: bool = setting(True, "Let an episode's queries inform each other.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.augmentation and not self.augment:
            raise InputError("--augmentation does nothing without --augment; add it or drop both.")
        if self.episodes_from and self.grouping != "single":
            raise InputError(f"--grouping={self.grouping} cannot take --episodes_from; drop one.")
        if not self.transductive and self.grouping != "single":
            raise InputError(
                f"--grouping={self.grouping} lets queries inform each other; drop "
                "--transductive=false."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig(_RunConfig):
    episode: EpisodeConfig = EpisodeConfig(queries=16)
    method: str = setting(
        "sbmtl", "The model to train.", choices=("sbmtl", *FROM_NOTHING, *SHIPPED_MODELS)
    )
    stages: tuple[str, ...] | None = setting(
        None, "The stages to run. The method's own if unset.", choices=STAGES
    )
    image_size: int | None = setting(
        None, "In pixels. The model's own if unset.", at_least=16, at_most=MOST_IMAGE_SIZE
    )
    depths: tuple[int, ...] = setting(
        (1, 1, 1, 1),
        "Blocks in each stage of the ResNet; 2,2,2,2 is ResNet-18.",
        at_least=1,
        at_most=64,
    )
    width: int = setting(64, "Channels in the first stage of the ResNet.", at_least=1, at_most=1024)
    adapted_blocks: int = setting(1, "Blocks that the inner loop fine-tunes.", at_least=1)
    inner_optimizer: str = setting("adam", "Of the inner loop.", choices=("adam", "sgd"))
    inner_learning_rate: float | None = setting(
        None,
        f"Of the inner loop. If unset, {PAPER_RATES[0]}, or with --encoders {PRETRAINED_RATES[0]}.",
        at_least=0,
        at_most=math.inf,
    )
    block_share: float | None = setting(
        None,
        "The adapted blocks' share of the learning rates. If unset, 1, or with --encoders "
        f"{PRETRAINED_RATES[1]}.",
        at_least=1e-9,
    )
    second_order: bool = setting(False, "Differentiate through the inner loop.")
    encoders: tuple[str, ...] | None = setting(None, ENCODERS_HELP)

    supervised_steps: int = setting(
        960_000, "Steps of supervised pre-training.", at_least=1, at_most=MOST_STEPS
    )
    episodic_steps: int = setting(
        40_000, "Steps of episodic pre-training.", at_least=1, at_most=MOST_STEPS
    )
    meta_steps: int = setting(
        20_000, "Steps of meta transfer-learning.", at_least=1, at_most=MOST_STEPS
    )
    head_steps: int = setting(
        4000, "Steps on stored branch scores.", at_least=1, at_most=MOST_STEPS
    )
    rates_steps: int = setting(
        200, "Steps that learn the adapters' rates and their trust.", at_least=1, at_most=MOST_STEPS
    )
    head_episodes: int = setting(400, "Episodes whose branch scores are stored.", at_least=1)
    images_per_class: int | None = setting(
        None, "Train on only this many of each.", at_least=2, at_most=math.inf
    )
    batch_size: int = setting(16, "Images in a supervised batch.", at_least=2, at_most=2**16)
    episodes_per_step: int = setting(
        1, "Episodes, or supervised batches, in a step.", at_least=1, at_most=2**14
    )
    learning_rate: float = setting(0.001, "Of the outer Adam.", at_least=0, at_most=math.inf)
    cosine_decay: bool = setting(False, "Decay the learning rate to zero over each stage.")
    warm_start: bool = setting(False, "Start episodic pre-training from the supervised encoder.")

    validation_episodes: int = setting(100, "Episodes in a validation; 0 for none.", at_least=0)
    validations: int = setting(20, "Validations in each stage, evenly spaced.", at_least=1)
    checkpoint_seconds: float = setting(
        120.0, "Time between checkpoints.", at_least=0, at_most=math.inf
    )

    @property
    def inner_rates(self) -> tuple[float, float]:
        """What `inner_learning_rate` and `block_share` come to."""
        rate, share = PRETRAINED_RATES if self.encoders else PAPER_RATES
        given = self.inner_learning_rate
        return rate if given is None else given, self.block_share or share

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= len(self.depths) <= 6:
            raise InputError(f"--depths has {len(self.depths)} stages; give 1 to 6.")
        if self.adapted_blocks > sum(self.depths) and not self.encoders:
            raise InputError(
                f"--adapted_blocks={self.adapted_blocks} is more than the {sum(self.depths)} "
                "blocks of --depths; lower it."
            )
        if self.encoders and self.method in FROM_NOTHING:
            raise InputError(
                f"--method={self.method} trains its own encoders; drop --encoders or use "
                "--method=sbmtl or a shipped model's name."
            )
        if self.stages is not None and not self.stages:
            raise InputError(f"--stages is empty; name some of {', '.join(STAGES)}.")
