"""Label a folder in your browser, from no labels on, in few clicks.

sbmtl label photos/

Your labels are saved at each action, in photos.labels.csv. Run again, it resumes.
"""

import contextlib
import logging
import os
import signal
import sys
import threading
import webbrowser
from pathlib import Path

from absl.flags import DEFINE_boolean, DEFINE_integer, FlagValues

from sbmtl_jax import files
from sbmtl_jax.cli import fit, flags
from sbmtl_jax.errors import InputError

TAKES_ARGUMENTS = True
_ADDRESS, _THREADS = "127.0.0.1", 8


def define(values: FlagValues) -> None:
    flags.define_text(values, "out", "The CSV of your labels. If unset, FOLDER.labels.csv.")
    DEFINE_integer("port", 0, "On this machine; 0 for any that is free.", 0, 65535, values)
    DEFINE_boolean("browser", True, "Open the page, where there is a screen.", flag_values=values)
    fit.define_features(values)


def run(values: FlagValues, *folders: str) -> None:
    if len(folders) != 1 or not folders[0] or not Path(folders[0]).expanduser().is_dir():
        raise InputError("Give one folder of images: sbmtl label FOLDER.")
    folder = Path(folders[0]).expanduser().resolve()
    files.check_local(named := values.out or f"{folder}.labels.csv")
    out = Path(named).expanduser().resolve()
    if out.suffix.lower() != ".csv":
        raise InputError(f"--out={values.out} is not a .csv file; give one.")

    import waitress

    from sbmtl_jax import outputs
    from sbmtl_jax.classifier.estimator import FewShotClassifier
    from sbmtl_jax.labelling.server import make_app
    from sbmtl_jax.labelling.session import Session

    outputs.check(out, intact=lambda _: True)  # The ledger judges what is in it.
    with files.exclusively(out.with_name(f".{out.name}.lock"), out):
        session = Session(folder, out, FewShotClassifier(**fit.settings(values)))
        app = make_app(session)
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # A grid asks for many images.
        try:
            server = waitress.create_server(app, host=_ADDRESS, port=values.port, threads=_THREADS)
        except OSError as error:
            raise InputError(f"--port={values.port}: {error.strerror}; choose another.") from None
        address = f"http://{_ADDRESS}:{server.effective_port}"
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with session.running(), contextlib.suppress(KeyboardInterrupt):
            print(f"Open {address}/{app.config['TOKEN']}/", flush=True)
            print(f"Your labels go to {out}. Press Ctrl+C to stop.", file=sys.stderr)
            if values.browser and _has_screen():
                once = f"{address}/{app.config['TICKET']}"
                threading.Thread(target=webbrowser.open, args=[once], daemon=True).start()
            server.run()


def _has_screen() -> bool:
    """Without one, a text browser would take over the terminal."""
    return sys.platform != "linux" or bool({"DISPLAY", "WAYLAND_DISPLAY"} & set(os.environ))
