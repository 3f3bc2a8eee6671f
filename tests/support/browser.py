"""Debian's Chromium, headless, for tests and benchmarks."""

import shutil


def launch(playwright):
    """It can reach loopback and nothing else."""
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    return playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
