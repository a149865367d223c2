"""Finding a checkpoint's files, in a local folder or on the Hugging Face hub."""

import functools
import re
from pathlib import Path

from adacal_jax.errors import UserError, one_line

CONFIG, WEIGHTS, TOKENIZER = "config.json", "model.safetensors", "tokenizer.json"


def checkpoint_file(source: str, name: str) -> Path | None:
    """Returns the local path of a checkpoint's file, or None if it has none. Only `CONFIG` must exist."""
    folder = Path(source).expanduser()
    if not folder.is_dir():  # Then `source` is a model's name on the hub.
        return _downloaded(source, name)
    if name == CONFIG and not (folder / name).is_file():
        raise UserError(f"{folder} has no {CONFIG}, so it is not a model's folder.")
    return folder / name if (folder / name).is_file() else None


@functools.cache
def _downloaded(source: str, name: str) -> Path | None:
    """Fetches the file `name` of the hub's model `source`, which is "owner/model" or "owner/model@revision".

    Returns its path in the cache, or None if the model has no such file. A missing `CONFIG` raises instead,
    because every model must have one.
    """
    if not (match := re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?", source)):
        raise UserError(
            f"pretrained is {source!r}, which is neither a folder nor a name such as timm/resnet18.a1_in1k."
        )
    repo_id, revision = match.groups()
    import huggingface_hub
    from huggingface_hub import errors

    explanations = {  # Subclasses come before their base classes.
        errors.GatedRepoError: "the model is gated. Accept its terms on huggingface.co, and set HF_TOKEN",
        errors.RepositoryNotFoundError: "no such model is visible. Check its spelling, or set HF_TOKEN",
        errors.RevisionNotFoundError: "the model has no such revision",
        errors.LocalEntryNotFoundError: "the hub cannot be reached, and the file is not in the local cache",
        errors.EntryNotFoundError: "the model has no such file",
    }
    try:
        return Path(huggingface_hub.hf_hub_download(repo_id, name, revision=revision))
    except Exception as error:  # The hub's errors share no class with those of its HTTP library.
        if isinstance(error, errors.LocalEntryNotFoundError):
            # The hub is unreachable and the file is not cached. So the lookup cannot give a path: it gives a
            # "does not exist" marker if an earlier download found the file missing, and otherwise None.
            missing_marker = huggingface_hub.try_to_load_from_cache(repo_id, name, revision=revision)
            model_lacks_file = bool(missing_marker)
        else:
            model_lacks_file = isinstance(error, errors.EntryNotFoundError)
        response = getattr(error.__cause__, "response", None)  # A mirror may answer with a plain 404.
        if name != CONFIG and (model_lacks_file or getattr(response, "status_code", None) == 404):
            return None
        explanation = next(
            (text for error_class, text in explanations.items() if isinstance(error, error_class)),
            one_line(error),
        )
        raise UserError(
            f"{source} is not a local folder, and its {name} could not be downloaded from the Hugging Face "
            f"hub: {explanation}."
        ) from error
