"""Which vision encoder goes with a model."""

from dataclasses import dataclass, replace

from pintpot.errors import ModelError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.files import read_in
from pintpot.models import family_of
from pintpot.models.qwen35_vision import VisionModel, load_vision
from pintpot.vision.sources import EncoderSource, given_source, nearby_sources


@dataclass(frozen=True)
class FoundEncoder:
    model: VisionModel | None
    warnings: tuple[str, ...] = ()


def find_encoder(
    name: str,
    checkpoint: Checkpoint,
    mmproj: str | None = None,
    *,
    download: bool = True,
    mapped: bool = True,
) -> FoundEncoder:
    """The encoder for `checkpoint`, which -m `name` gave.

    Trouble with `mmproj` raises ModelError. Trouble with an encoder that nobody asked for is only a
    warning. Without `download`, an encoder on the hub has zeros for weights.
    """
    if not family_of(checkpoint).has_vision:
        if mmproj:
            raise ModelError(
                f"{checkpoint.name} is a {checkpoint.architecture} model, which reads no images. "
                "Leave out --mmproj."
            )
        return FoundEncoder(None)
    if mmproj:
        if model := _load(given_source(mmproj), checkpoint, download, mapped):
            return FoundEncoder(model)
        raise ModelError(f"{mmproj} holds no vision encoder. Give --mmproj an mmproj .gguf file.")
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
            return FoundEncoder(model, (doubt,) if source.doubtful else ())
    except ModelError as error:
        problems.append(error)
    return FoundEncoder(None, tuple(f"Images are off. {problem}" for problem in problems[:1]))


def _load(
    source: EncoderSource, language: Checkpoint, download: bool, mapped: bool
) -> VisionModel | None:
    encoder = source.look()
    if encoder is None:
        return None
    model, width = load_vision(encoder), language.hyperparameters.get("embedding_length")
    if model.output_width != width:
        raise ModelError(
            f"{encoder.path} is the vision encoder of another model: its embeddings have "
            f"{model.output_width} values, and those of {language.name} have {width}. Use the one "
            "that was published with this model."
        )
    if not download or (mapped and not source.fetch):
        return model
    if source.fetch:  # only now that it is known to suit
        encoder = source.fetch()
    if not mapped:
        encoder = replace(
            encoder, tensors={key: read_in(each) for key, each in encoder.tensors.items()}
        )
    return load_vision(encoder)
