"""vLLM's entry point. vLLM calls it in every process of every user, so the rest is imported only when asked for."""

from contextlib import suppress
from typing import Any

from shardload.engines.vllm.hooks import NAME


def register() -> None:
    """Add `--load-format shardload`, `--config-format shardload`, and the weight transfer backend `shardload`."""
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
    from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader
    from vllm.transformers_utils.config import ConfigParserBase, register_config_parser

    from shardload.engines.vllm.adapting import adapt_vllm

    class LazyLoader(BaseModelLoader):  # type: ignore[misc]
        def __new__(cls, load_config: Any) -> Any:
            from shardload.engines.vllm.loader import VllmLoader

            return VllmLoader(load_config)

    class LazyParser(ConfigParserBase):  # type: ignore[misc]
        def __new__(cls) -> Any:
            from shardload.engines.vllm.config import ShardloadParser

            return ShardloadParser()

    adapt_vllm()
    register_model_loader(NAME)(LazyLoader)
    register_config_parser(NAME)(LazyParser)
    with suppress(ValueError):  # it is registered already
        WeightTransferEngineFactory.register_engine(NAME, "shardload.engines.vllm.transfer", "ShardloadTransfer")
    register_trainer_engine()


def register_trainer_engine() -> None:
    from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

    with suppress(ValueError):
        WeightTransferTrainerFactory.register_engine(NAME, "shardload.vllm", "ShardloadTrainerEngine")
