"""Debian's Chromium, headless, for tests and benchmarks."""

import shutil


def launch(playwright):
    """It can reach loopback and nothing else."""
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    # Each new window would draw its address bar's menus, which is most of a short test's CPU.
    flags.append(
        "--disable-features=WebUIOmniboxPopup,WebUIOmniboxAimPopup,SpareRendererForSitePerProcess"
    )
    return playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
