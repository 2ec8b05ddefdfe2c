"""Run notebooks in a real kernel and store their outputs, without what only makes sense live."""

import re
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def tidy(outputs: list[nbformat.NotebookNode]) -> list[nbformat.NotebookNode]:
    kept = []
    for output in outputs:
        if output.output_type == "stream":
            if output.name == "stderr":
                continue  # warnings carry this machine's paths
            output.text = re.sub(r"[^\n]*\r", "", output.text)  # finished bars
            output.text = re.sub(rf"{re.escape(tempfile.gettempdir())}/tmp\w+", "folder", output.text)
            if not output.text.strip():
                continue
        elif "text/html" in output.data:
            output.data.pop("text/markdown", None)  # fastprogress gives its HTML again in a code fence
            output.data["text/html"] = re.sub(r"<progress.*?</progress>[^<]*", "", output.data["text/html"], flags=re.S)
            has_text = re.sub(r"<[^>]*>|\s", "", output.data["text/html"])
            if not has_text or output.data["text/html"].lstrip().startswith("<style>"):
                continue
        kept.append(output)
    return kept


for path in map(Path, sys.argv[1:]):
    notebook = nbformat.read(path, 4)
    client = NotebookClient(notebook, timeout=None, record_timing=False, coalesce_streams=True)
    client.execute(cwd=path.parent)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = tidy(cell.outputs)
    nbformat.write(notebook, path)
    print(path)
