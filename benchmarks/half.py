"""Answers in bf16 on a CPU that has it: beside our own fp32, and beside transformers in bf16."""

from benchmarks.answers import N_PROMPTS, best_batch_size, n_same
from benchmarks.harness import compare, in_turn


def has_bf16() -> bool:
    "Return whether the device is a CPU with bf16."
    from fastlm.runtime.devices import best_device, capabilities

    return best_device().type == "cpu" and "bf16" in capabilities(best_device()).half_formats


def half_answers(data: str, repeats: int) -> None:
    "on a CPU with bf16 only: answers beside fp32, and beside transformers in bf16"
    if not has_bf16():
        print("Skipped: this is not a CPU with bf16.")
        return
    job = {"job": "answers.answer_job", "data": data, "task": "instructions"}
    job["bs"] = best_batch_size(job | {"precision": "bf16"})
    contenders = [("fastlm", "bf16"), ("fastlm", "fp32"), ("transformers", "bf16")]
    jobs = {f"{who}, {precision}": job | {"who": who, "precision": precision} for who, precision in contenders}
    results = in_turn(repeats, jobs)
    compare(results, "answers/s", "fastlm, fp32")
    compare(results, "answers/s", "transformers, bf16")
    print(f"{n_same(results['fastlm, bf16'], results['fastlm, fp32'])} of {N_PROMPTS} answers are those of fp32")
