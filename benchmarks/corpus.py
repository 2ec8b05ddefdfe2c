"""Text to stored tokens: its speed, and memory and time as the corpus grows."""

import tempfile
import time
import tracemalloc
from pathlib import Path

from benchmarks.harness import compare, in_turn, run, table

TOKENIZERS = ("distilgpt2", "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM3-3B", "google-t5/t5-small")


def write_corpus(data: str, folder: Path, megabytes: int, shape: str) -> None:
    "Shakespeare and WikiText over and over, as one 'file', as one 'line', or as 'files' of 2,000 bytes."
    text = b"".join(Path(data, name).read_bytes() for name in ("tinyshakespeare.txt", "wikitext-2-test.txt"))
    text = text.replace(b"\n", b" ") if shape == "line" else text
    size, count = (2000, megabytes * 500) if shape == "files" else (1_000_000, megabytes)
    for i in range(count):
        path = folder / (f"{i // 1000}/{i}.txt" if shape == "files" else "all.txt")
        path.parent.mkdir(parents=True, exist_ok=True)
        at = i * size % (len(text) - size)
        with open(path, "ab") as file:
            file.write(text[at : at + size].decode(errors="ignore").encode())


def build(folder: str, tokenizer: str, who: str = "fastlm") -> dict[str, float]:
    from transformers import AutoTokenizer

    loaded, size = (
        AutoTokenizer.from_pretrained(tokenizer),
        sum(file.stat().st_size for file in Path(folder).rglob("*.txt")),
    )
    if who == "fastlm":
        from fastlm import CausalLMDataLoaders

        def work() -> None:
            CausalLMDataLoaders.from_folder(folder, loaded).one_batch()
    else:
        from datasets import load_dataset

        def work() -> None:
            rows = load_dataset("text", data_files=str(Path(folder, "all.txt")), keep_linebreaks=True)["train"]
            rows.map(
                lambda batch: loaded(batch["text"], return_attention_mask=False), batched=True, remove_columns="text"
            )

    start = time.perf_counter()
    work()
    built = time.perf_counter()
    if who == "fastlm":
        work()
    return {
        "MB/s": size / 1e6 / (built - start),
        "seconds": built - start,
        "reopen seconds": time.perf_counter() - built,
    }


def _compare_tokenizers(name: str, folder: str, repeats: int) -> None:
    for tokenizer in TOKENIZERS:
        print(f"{name}, {tokenizer}\n")
        jobs = {
            who: {"job": "corpus.build", "folder": folder, "tokenizer": tokenizer, "who": who}
            for who in ("fastlm", "datasets.map")
        }
        compare(in_turn(repeats, jobs), "MB/s", "datasets.map")


def tokenizing(data: str, repeats: int) -> None:
    "MB of text a second to tokens on disk, from 30 MB of prose that repeats itself and from 5 MB that does not"
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(data, Path(folder), 30, "file")
        _compare_tokenizers("30 MB", folder, repeats)
        Path(folder, "all.txt").write_bytes(b"".join(map(Path.read_bytes, sorted(Path(data).rglob("*.txt")))))
        _compare_tokenizers("each text once", folder, repeats)


def large_corpora(data: str, repeats: int) -> None:
    "peak memory and time from 20 MB to 2 GB, once each"
    rows, keys = [], ["seconds", "reopen seconds", "peak_mb"]
    for shape, megabytes in [
        *((shape, size) for shape in ("file", "line", "files") for size in (20, 200)),
        ("file", 2000),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            write_corpus(data, Path(folder), megabytes, shape)
            result = run("corpus.build", folder=folder, tokenizer="distilgpt2")
        rows.append([shape, megabytes, *(result[key] for key in keys)])
    table(["shape", "MB", *keys], rows)


def split_job(n: int) -> dict[str, float]:
    from fastlm import CausalLMDataLoaders, train_tokenizer
    from fastlm.tokens.splitting import split_stream

    Path("lines.txt").write_text("\n".join(f"Line {i % (n - n // 10)}" for i in range(n)))  # a tenth are copies
    tokenizer = train_tokenizer(["Line 0123456789"], 300)
    stream = CausalLMDataLoaders.from_file("lines.txt", tokenizer, valid_pct=0, by_line=True).train.dataset.stream
    start = time.perf_counter()
    split_stream(stream, 0.1, 0, may_cut=False)
    seconds = time.perf_counter() - start
    tracemalloc.start()
    split_stream(stream, 0.1, 0, may_cut=False)
    return {"seconds": seconds, "MB": tracemalloc.get_traced_memory()[1] / 1e6}


def splitting(data: str, repeats: int) -> None:
    "time and memory to split 100,000 and 1,000,000 stored documents"
    results = {n: run("corpus.split_job", n=n) for n in (100_000, 1_000_000)}
    table(["", "seconds", "MB"], [[n, result["seconds"], result["MB"]] for n, result in results.items()])
