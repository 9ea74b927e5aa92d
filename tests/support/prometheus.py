"""A real Prometheus on loopback, which scrapes one server."""

import contextlib
import json
import subprocess
import urllib.parse
import urllib.request

from hotrow.serving.triton.server.process import Address
from support.serving import answers
from support.waiting import eventually


class Prometheus:
    def __init__(self, url):
        self._url = url

    def _get(self, path, **query):
        url = f"{self._url}/api/v1/{path}?{urllib.parse.urlencode(query)}"
        eventually(lambda: answers(f"{self._url}/-/ready"))
        with urllib.request.urlopen(url) as reply:
            return json.load(reply)["data"]

    def query(self, expression):
        """Returns the labels and the value of each series."""
        found = self._get("query", query=expression)["result"]
        return [(each["metric"], float(each["value"][1])) for each in found]

    def rules(self):
        return [rule for group in self._get("rules")["groups"] for rule in group["rules"]]


@contextlib.contextmanager
def scraping(address, rules, folder):
    (folder / "rules.yaml").write_text(rules)
    target = {"targets": [f"{address.host}:{address.metrics_port}"]}
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [{"job_name": "hotrow", "static_configs": [target]}],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    own = Address.unused().url
    flags = ["--config.file=prometheus.yml", f"--web.listen-address={own}", "--log.level=error"]
    with subprocess.Popen(
        ["prometheus", *flags, "--storage.tsdb.path=data"], cwd=folder
    ) as process:
        try:
            yield Prometheus(f"http://{own}")
        finally:
            process.kill()
