"""Decode steps of recent architectures, at their published widths and as JAX libraries spell them."""

from .architecture import Architecture
from .bart import BartBeams
from .deepseek import DeepSeek
from .gemma2 import Gemma2
from .gemma4 import GEMMA4_E2B, Gemma4
from .gemma_lora import GemmaLora
from .griffin import Griffin
from .grok import Grok
from .llama4 import Llama4
from .mamba2 import Mamba2
from .qwen3_next import Qwen3Next
from .rwkv7 import RWKV7
from .t5 import T5
from .whisper import Whisper

ARCHITECTURES: dict[str, Architecture] = {
    "mamba2": Mamba2(),
    "qwen3-next": Qwen3Next(),
    "gemma4-31b": Gemma4(),
    "gemma4-e2b": GEMMA4_E2B,
    "whisper": Whisper(),
    "t5": T5(),
    "deepseek-absorbed": DeepSeek(cached="absorbed"),
    "deepseek-expanded": DeepSeek(cached="expanded"),
    "deepseek-per-head": DeepSeek(cached="per_head"),
    "llama4": Llama4(),
    "rwkv7": RWKV7(),
    "grok1": Grok(),
    "griffin": Griffin(),
    "gemma-lora": GemmaLora(),
    "gemma-lora-in-place": GemmaLora(appends=False),
    "gemma2-slots-last": Gemma2(),
    "bart-beams": BartBeams(),
}

__all__ = ["ARCHITECTURES", "Architecture"]
