"""Which vision tower goes with a model."""

from dataclasses import dataclass, replace

from pintpot.errors import ModelError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.files import read_in
from pintpot.models import family_of
from pintpot.models.vision import VisionModel, load_vision
from pintpot.vision.sources import Source, given_source, nearby_sources


@dataclass(frozen=True)
class Finding:
    model: VisionModel | None
    warnings: tuple[str, ...] = ()


def find_tower(
    name: str,
    checkpoint: Checkpoint,
    mmproj: str | None = None,
    *,
    download: bool = True,
    mapped: bool = True,
) -> Finding:
    """The tower for `checkpoint`, which -m `name` gave.

    Trouble with `mmproj` raises ModelError. Trouble with a tower that nobody asked for is only a
    warning. Without `download`, a tower on the hub has zeros for weights.
    """
    if not family_of(checkpoint).has_vision:
        if mmproj:
            raise ModelError(
                f"{checkpoint.name} is a {checkpoint.architecture} model, which reads no images. "
                "Leave out --mmproj."
            )
        return Finding(None)
    if mmproj:
        if model := _load(given_source(mmproj), checkpoint, download, mapped):
            return Finding(model)
        raise ModelError(f"{mmproj} holds no vision tower. Give --mmproj an mmproj .gguf file.")
    problems = []
    try:
        for source in nearby_sources(name, checkpoint):
            try:
                model = _load(source, checkpoint, download, mapped)
            except ModelError as error:
                problems.append(error)
                continue
            doubt = (
                f"Images are read with {source.name}, whose name differs from the model's. If it "
                "belongs to another model, give --mmproj or --no-mmproj."
            )
            return Finding(model, (doubt,) if source.doubtful else ())
    except ModelError as error:
        problems.append(error)
    return Finding(None, tuple(f"Images are off. {problem}" for problem in problems[:1]))


def _load(source: Source, language: Checkpoint, download: bool, mapped: bool) -> VisionModel | None:
    tower = source.look()
    if tower is None:
        return None
    model, width = load_vision(tower), language.hyperparameters.get("embedding_length")
    if model.output_width != width:
        raise ModelError(
            f"{tower.path} is the vision tower of another model: its embeddings have "
            f"{model.output_width} values, and those of {language.name} have {width}. Use the one "
            "that was published with this model."
        )
    if not download or (mapped and not source.fetch):
        return model
    if source.fetch:  # only now that it is known to suit
        tower = source.fetch()
    if not mapped:
        tower = replace(tower, tensors={key: read_in(each) for key, each in tower.tensors.items()})
    return load_vision(tower)
