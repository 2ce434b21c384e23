"""The commands of docs/deployment.md, outside a container."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from lite.helpers import ask, version_of, wait_until
from lite.object_store import bucket, seaweed  # noqa: F401
from servers import ServerProcess
from support import ROOT

from carls_lite import _cli

pytestmark = pytest.mark.one_store


def test_a_canary_a_release_a_rollback_and_a_backup(bucket, tmp_path, monkeypatch):
    page = (ROOT / "docs/deployment.md").read_text()
    page = page.replace("s3://shop", bucket.url).replace(":shop/", f":{bucket.url[5:]}/")

    def blocks(language):
        return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)

    def run(line):
        program, *arguments = shlex.split(line)
        if program == "carls-ops":
            assert _cli.main(arguments) == 0
            return
        settings = {"RCLONE_S3_PROVIDER": "Other", "RCLONE_CONFIG": os.devnull}
        settings["RCLONE_S3_ENDPOINT"] = os.environ["AWS_ENDPOINT_URL"]
        beside = f"{Path(os.environ.get('WEED', '.')).parent}{os.pathsep}{os.environ['PATH']}"
        command = [
            shutil.which(program, path=beside) or pytest.skip("It needs rclone."),
            *arguments,
        ]
        subprocess.run(command, check=True, env=os.environ | settings, timeout=120)

    def start(track):
        # The test listens on loopback alone.
        text = " ".join(container["args"][1:]).replace("0.0.0.0", "127.0.0.1").replace("8080", "0")
        options = re.sub(r"(--[\w-]+)=", r"\1 ", text).replace("stable", track).split()
        servers.append(ServerProcess(*options, fresh=True))
        return servers[-1].start()

    job, deployment, _ = yaml.safe_load_all(*blocks("yaml"))
    (trainer,) = job["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    (release, rollback, backup), servers = [own.splitlines() for own in blocks("sh")], []
    probes = [container[kind]["httpGet"]["path"] for kind in ("livenessProbe", "readinessProbe")]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(*trainer["env"][0].values())
    bucket.files.put("stock.csv", b"key,tag\njam,stocked\n")
    try:
        stable, canary = start("stable"), start("canary")
        assert [ask(stable, path)[0] for path in probes] == [200, 503]
        exec(*blocks("python"), {})
        run(release[1])
        exec(*blocks("python"), {})
        wait_until(lambda: (version_of(stable), version_of(canary)) == (1, 2))
        for lines, number in (release, 2), (rollback, 1):
            for line in lines:
                run(line)
            wait_until(lambda number=number: version_of(stable) == number)
            request = {"inputs": {"user": ["ada"]}, "with_tags": "stocked"}
            assert ask(stable, "/v1/endpoints/recommend", request)[1]["keys"] == [["jam"]]
        assert [ask(stable, path)[0] for path in probes] == [200, 200]
    finally:
        for server in servers:
            server.end()
    for line in backup:
        run(line)
    assert (tmp_path / "backup/labels/stable").read_text() == "1\n"
