"""A sentence model in ONNX form, run in this process."""

import asyncio
import hashlib
import importlib
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from perdure.kernel.core.errors import ConfigError, ModelError

DEFAULT = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
"""The length that MiniLM is meant for. The rest of a text is not read."""
_FILES = "tokenizer.json", "onnx/model.onnx"


def _module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ConfigError(
            f"A local embedder needs the package {name}. Install Perdure with its [embeddings] extra."
        ) from None


class LocalEmbedder:
    """An embedder from a folder or a Hugging Face repository. Making one blocks, and may download."""

    def __init__(self, source: str) -> None:
        self._numpy, onnx, self._tokenizers = map(_module, ("numpy", "onnxruntime", "tokenizers"))
        hub = _module("huggingface_hub")
        folder = Path(source).expanduser()
        options = onnx.SessionOptions()
        # Otherwise idle threads would burn CPU.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            words, weights = (
                str(folder / name) if folder.is_dir() else hub.hf_hub_download(source, name)
                for name in _FILES
            )
            self._tokenizer = self._tokenizers.Tokenizer.from_file(words).compile()
            self._session = onnx.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
        except Exception as error:
            raise ConfigError(
                f"The embedder {source!r} could not be loaded: {str(error).strip().splitlines()[0]} "
                f'Check the network, or write "local:FOLDER" for a folder that has {" and ".join(_FILES)}.'
            ) from None
        with open(weights, "rb") as file:
            # Named for its weights, so that new ones under an old name are noticed.
            self.model = f"local:{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"
        self._running = threading.Lock()

    async def embed(self, texts: Sequence[str]) -> Sequence[Sequence[float]]:
        """One vector for each text, in order, computed in a thread. Raises `ModelError`."""
        try:
            return await asyncio.to_thread(lambda: [self._vector(text) for text in texts])
        except Exception as error:
            raise ModelError(f"{self.model} failed: {error}. Check that it is a sentence model.") from None

    def _vector(self, text: str) -> list[float]:
        """Embed one text.

        Singly, texts need no padding, and a query can run between those of a large batch.
        """
        cut = self._tokenizers.Truncation(MAX_TOKENS)
        # Few tokens have 32 characters, so this spares tokenizing a long text only to cut it.
        tokens = self._tokenizer.encode(text[: MAX_TOKENS * 32], padding=None, truncation=cut)
        ids = self._numpy.array([tokens.ids], "int64")
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        with self._running:
            states = self._session.run(
                None, {each.name: inputs[each.name] for each in self._session.get_inputs()}
            )
        vector: list[float] = states[0][0].mean(axis=0).tolist()
        return vector
