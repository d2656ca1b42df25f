"""From a raw crawl to a trained language model on one Lance table.

Each name is imported on first use, so that importing the package loads nothing else.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from quintain.columns.ask.ask import ask as ask
    from quintain.columns.attach.attach import attach as attach
    from quintain.columns.classifier.classify import classify as classify
    from quintain.columns.classifier.fit import fit_classifier as fit_classifier
    from quintain.columns.clean.clean import clean as clean
    from quintain.columns.derive import derive as derive
    from quintain.columns.embed import embed as embed
    from quintain.columns.language import language as language
    from quintain.columns.quality.quality import quality as quality
    from quintain.columns.tokens.chunk import chunk as chunk
    from quintain.columns.tokens.tokenize import tokenize as tokenize
    from quintain.columns.web.extract import extract as extract
    from quintain.duplicates.dedup import dedup as dedup
    from quintain.engine.backfill.backfill import backfill as backfill
    from quintain.engine.expand.expand import expand as expand
    from quintain.engine.maintenance.status import status as status
    from quintain.engine.udfs.udf import udf as udf
    from quintain.errors import QuintainError as QuintainError
    from quintain.explore.search.search import search as search
    from quintain.explore.sql import sql as sql
    from quintain.files.export.export import export as export
    from quintain.files.ingest.ingest import ingest as ingest
    from quintain.files.recipe import recipe as recipe
    from quintain.pipelines.ablation.ablate import ablate as ablate
    from quintain.pipelines.deletion.delete import delete as delete
    from quintain.pipelines.flagging import blocklist as blocklist
    from quintain.pipelines.flagging import decontaminate as decontaminate
    from quintain.pipelines.prepare import prepare as prepare
    from quintain.pipelines.refresh import refresh as refresh
    from quintain.streaming.attention import cu_seqlens as cu_seqlens
    from quintain.streaming.attention import document_mask as document_mask
    from quintain.streaming.stream import Stream as Stream
    from quintain.streaming.trainer import StreamTrainer as StreamTrainer
    from quintain.table.history import restore as restore
    from quintain.table.source import Source as Source
    from quintain.training.evaluation.evaluate import evaluate as evaluate
    from quintain.training.train import train as train

# Lance reads this when it is imported, and would otherwise warn of ordinary things in every job's log.
os.environ.setdefault("LANCE_LOG", "error")

_MODULES = {
    "QuintainError": "errors",
    "Source": "table.source",
    "Stream": "streaming.stream",
    "StreamTrainer": "streaming.trainer",
    "ablate": "pipelines.ablation.ablate",
    "ask": "columns.ask.ask",
    "attach": "columns.attach.attach",
    "backfill": "engine.backfill.backfill",
    "blocklist": "pipelines.flagging",
    "chunk": "columns.tokens.chunk",
    "classify": "columns.classifier.classify",
    "clean": "columns.clean.clean",
    "cu_seqlens": "streaming.attention",
    "decontaminate": "pipelines.flagging",
    "dedup": "duplicates.dedup",
    "delete": "pipelines.deletion.delete",
    "derive": "columns.derive",
    "document_mask": "streaming.attention",
    "embed": "columns.embed",
    "evaluate": "training.evaluation.evaluate",
    "expand": "engine.expand.expand",
    "export": "files.export.export",
    "extract": "columns.web.extract",
    "fit_classifier": "columns.classifier.fit",
    "ingest": "files.ingest.ingest",
    "language": "columns.language",
    "prepare": "pipelines.prepare",
    "quality": "columns.quality.quality",
    "recipe": "files.recipe",
    "refresh": "pipelines.refresh",
    "restore": "table.history",
    "search": "explore.search.search",
    "sql": "explore.sql",
    "status": "engine.maintenance.status",
    "tokenize": "columns.tokens.tokenize",
    "train": "training.train",
    "udf": "engine.udfs.udf",
}
# `from quintain import *` must work without any extra.
__all__ = [name for name in _MODULES if name != "StreamTrainer"]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'quintain' has no attribute {name!r}")
    return getattr(import_module(f"quintain.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(_MODULES)
