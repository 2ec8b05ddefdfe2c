"""bf16 on a CPU that has it: beside our own fp32, and beside the peers in bf16."""

from benchmarks.answers import N_PROMPTS, best_batch_size, n_same
from benchmarks.harness import Result, compare, in_turn


def _race(repeats: int, job: Result, peer: str, key: str) -> dict[str, list[Result]]:
    contenders = [("fastlm", "bf16"), ("fastlm", "fp32"), (peer, "bf16")]
    jobs = {f"{who}, {precision}": job | {"who": who, "precision": precision} for who, precision in contenders}
    results = in_turn(repeats, jobs)
    compare(results, key, "fastlm, fp32")
    compare(results, key, f"{peer}, bf16")
    return results


def half_precision(data: str, repeats: int) -> None:
    "on a CPU with bf16 only: text, conversations and answers beside fp32, and beside the peers in bf16"
    from fastlm.runtime.devices import best_device, capabilities

    if best_device().type != "cpu" or "bf16" not in capabilities(best_device()).half_formats:
        print("Skipped: this is not a CPU with bf16.")
        return
    _race(repeats, {"job": "contenders.train", "data": data}, "trainer", "tokens/s")
    _race(repeats, {"job": "chats.chat_job", "data": data}, "trl", "rows/s")
    job = {"job": "answers.answer_job", "data": data, "task": "instructions"}
    job["bs"] = best_batch_size(job | {"precision": "bf16"})
    results = _race(repeats, job, "transformers", "answers/s")
    print(f"{n_same(results['fastlm, bf16'], results['fastlm, fp32'])} of {N_PROMPTS} answers are those of fp32")
