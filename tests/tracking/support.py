"""Run directories that no trainer wrote, and the content of a report's page."""

import json
from dataclasses import replace
from html.parser import HTMLParser

from launcher.config.schema import Config
from launcher.storage.rundir import RunDirectory

MARKUP = "</script><b>$x^$%{y}</b>"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text, self.scripts, self.source = [], [], "", [], path.read_text()
        self.feed(self.source)
        self.data = json.loads(self.scripts[0])

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        if self.cdata_elem == "script":
            self.scripts.append(data)
        elif self.cdata_elem is None:
            self.text += data


def write_lines(path, rows, last=""):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows) + last)


def make_run(path, result=None, meshes=({"shard": 2},), seed=0, losses=(9, None, 3, 2.25, 1.8, 1.5)):
    run = RunDirectory(path)
    path.mkdir(exist_ok=True, parents=True)
    run.write_config(replace(Config(), seed=seed))
    measures = {"grad_norm": 1.0, "lr": 0.01, "tokens_per_s": 100.0, "peak_memory_bytes": 2**28}
    rows = [
        {"step": step, "loss": loss, "tokens": 360 * step, "total_flops": 1e9 * step, **measures}
        for step, loss in enumerate(losses, 1)
    ]
    write_lines(run.metrics_file, rows, '{"step": 7, "lo')
    write_lines(run.starts_file, [{"step": 3 * index, "mesh": mesh} for index, mesh in enumerate(meshes)])
    if result:
        run.write_result(result)
    return run
