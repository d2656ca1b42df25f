"""FineWeb's recipe in datatrove, on two cores: `datatrove_fineweb.py WARC_FOLDER OUT TOKENIZER_JSON EXTRACTOR`.

It runs in the peers' venv. The URL filter and the language filter are left out, since both download their data.
"""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import dedup, filters
from datatrove.pipeline.extractors import Trafilatura
from datatrove.pipeline.extractors.base import BaseExtractor
from datatrove.pipeline.formatters import PIIFormatter
from datatrove.pipeline.readers import JsonlReader, WarcReader
from datatrove.pipeline.tokens import DocumentTokenizer
from datatrove.pipeline.writers import JsonlWriter


class Resiliparse(BaseExtractor):
    """datatrove has no such extractor of its own."""

    name = "Resiliparse"

    def __init__(self, timeout: float) -> None:  # abstract in the base class
        super().__init__(timeout)

    def extract(self, text: str) -> str:
        from resiliparse.extract.html2text import extract_plain_text

        return extract_plain_text(text, main_content=True, alt_texts=False, list_bullets=False)


if __name__ == "__main__":
    warcs, out, tokenizer, extractor = sys.argv[1:]
    extract = Trafilatura(favour_precision=False, deduplicate=False, timeout=30)
    extract = Resiliparse(timeout=30) if extractor == "resiliparse" else extract
    gopher = filters.GopherRepetitionFilter(), filters.GopherQualityFilter()
    cleaning = filters.C4QualityFilter(filter_no_terminal_punct=False), filters.FineWebQualityFilter(), PIIFormatter()
    tokens = DocumentTokenizer(
        f"{out}/tokens", tokenizer_name_or_path=tokenizer, eos_token="<|endoftext|>", shuffle_documents=False
    )
    stages = [
        (
            [
                WarcReader(warcs),
                extract,
                *gopher,
                JsonlWriter(f"{out}/text"),
                dedup.MinhashDedupSignature(f"{out}/signatures"),
            ],
            2,
        ),
        ([dedup.MinhashDedupBuckets(f"{out}/signatures", f"{out}/buckets")], 14),
        ([dedup.MinhashDedupCluster(f"{out}/buckets", f"{out}/remove")], 1),
        ([JsonlReader(f"{out}/text"), dedup.MinhashDedupFilter(f"{out}/remove"), *cleaning, tokens], 2),
    ]
    for number, (pipeline, tasks) in enumerate(stages):
        LocalPipelineExecutor(pipeline, tasks, min(tasks, 2), f"{out}/logs/{number}", start_method="fork").run()
