"""What a trial does about trackers and the Hugging Face Hub. The Hub is a server of the test's own, on loopback."""

import http.server
import json
import sys
import threading

import pytest
from command_support import ONE_RANK, SCRIPTS
from support import needs_deepspeed

pytestmark = pytest.mark.slow


@pytest.fixture
def hub():
    """Has one file in every repository, and records each request that would change something."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            for name, value in {"Content-Length": 2, "ETag": '"e"', "X-Repo-Commit": "c" * 40}.items():
                self.send_header(name, str(value))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(b"{}")

        def do_POST(self):
            server.writes.append(self.path)
            self.send_error(400)

        do_PUT = do_DELETE = do_POST

    pytest.importorskip("huggingface_hub")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.writes = []
        server.variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_TOKEN": "hf_test"}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_trackers_are_off_even_if_the_launch_script_turns_them_on(user):
    code = "import os, json; print(json.dumps([os.getenv(name) for name in ('WANDB_MODE', 'MLFLOW_TRACKING_URI')]))"
    line = f'echo $WANDB_MODE; WANDB_MODE=online MLFLOW_TRACKING_URI=databricks {sys.executable} -c "{code}"'
    in_shell, in_python = user.check_shell(line, WANDB_MODE="online")["output"]
    assert (in_shell, json.loads(in_python)) == ("disabled", ["disabled", None])


def test_the_hub_serves_downloads_that_are_kept_and_gets_no_upload(user, hub):
    user.write(
        "job.py",
        """
import huggingface_hub as hub
print(open(hub.hf_hub_download("me/model", "config.json")).read())
for upload in (
    lambda: hub.create_repo("me/model"),
    lambda: hub.upload_file(path_or_fileobj="job.py", path_in_repo="a", repo_id="me/model"),
    lambda: hub.HfApi().upload_folder(folder_path=".", repo_id="me/model"),
    lambda: hub.delete_file("config.json", "me/model"),
):
    try:
        upload()
    except ConnectionError:
        print("refused")
""",
    )
    run = user.check_shell(f"{sys.executable} job.py", **hub.variables)
    assert (run["output"][-5:], hub.writes) == (["{}", *["refused"] * 4], [])
    assert "huggingface_hub.create_commit" in run["skipped_saves"]
    assert [path.read_text() for path in user.home.glob(".cache/huggingface/hub/**/config.json")] == ["{}"]


@needs_deepspeed
def test_a_trainer_that_pushes_each_checkpoint_is_checked_without_that(user, hub):
    pytest.importorskip("accelerate")
    script = (SCRIPTS / "hugging_face.py").read_text().replace("save_steps=1,", "save_steps=1, push_to_hub=True,")
    alone = 'torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)'
    user.write("job.py", script.replace("\nsizes = ", f"\n{alone}\nsizes = "))
    run = user.check_shell(f"{sys.executable} job.py 100", **hub.variables, **ONE_RANK)
    assert (run["verdict"], run["skipped_saves"], hub.writes) == ("match", ["Trainer.push_to_hub"], []), run
