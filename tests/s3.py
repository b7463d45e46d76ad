"""A real S3 server on loopback: MinIO where it is installed, else moto."""

import os
import shutil
import socket
import subprocess
import sys
import time

import psutil
import s3fs

from tests.processes import free_port


class S3Server:
    def __init__(self, folder):
        self.folder, self.port, self.minio = folder, free_port(), shutil.which("minio")
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing-only",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
        }

    def __enter__(self):
        self._start()
        self.fs = s3fs.S3FileSystem(
            key="testing",
            secret="testing-only",
            endpoint_url=self.environment["AWS_ENDPOINT_URL"],
            client_kwargs={"region_name": "us-east-1"},
            use_listings_cache=False,
        )
        self.fs.call_s3("create_bucket", Bucket="bucket")
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def stop(self):
        """Begin an outage. moto keeps its objects in memory, so it is only frozen."""
        self.__exit__() if self.minio else psutil.Process(self._process.pid).suspend()

    def restart(self):
        self._start() if self.minio else psutil.Process(self._process.pid).resume()

    def _start(self):
        minio = [self.minio, "server", "--quiet", "--address", f"127.0.0.1:{self.port}", self.folder]
        moto = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]
        settings = {
            "ROOT_USER": "testing",
            "ROOT_PASSWORD": "testing-only",
            "BROWSER": "off",
            "UPDATE": "off",
        }
        environment = os.environ | {f"MINIO_{name}": value for name, value in settings.items()}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(minio if self.minio else moto, env=environment, **quiet)
        while True:
            assert self._process.poll() is None, "the S3 server did not start"
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return time.sleep(0.5)
            time.sleep(0.05)
