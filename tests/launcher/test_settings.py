"""The process-wide settings that a program makes hold in its ranks."""

from tests.launcher.programs import passes


def test_later_changes_to_logging_the_folder_and_the_environment_reach_the_ranks(box):
    box.write("import os; MODE = os.environ.get('MODE')", "below/late.py")
    printed = passes(
        box,
        """
        import contextvars, logging, warnings

        os.environ["GONE"] = "1"
        ranks = dist.start(1)

        log = logging.getLogger("app")
        for level in (logging.DEBUG, logging.NOTSET):
            log.setLevel(level)
            log.propagate = not level
            assert run(lambda: (log.level, log.propagate)) == (level, not level)

        class AddJob(logging.Filter):
            def filter(self, record):
                record.job = job
                return True
        class Loud(logging.Formatter):
            def format(self, record):
                return super().format(record).upper()
        handler, job = logging.StreamHandler(sys.stdout), "a"
        handler.setFormatter(Loud("%(job)s %(message)s"))
        log.addHandler(handler)
        run(tuple)
        handler.addFilter(AddJob())
        log.addFilter(lambda record: record.msg != "hidden")
        for job in "ab":
            run(lambda: (log.error("shown"), log.error("hidden")))
        log.removeHandler(handler)
        log.filters.clear()
        assert run(lambda: (log.handlers, log.filters)) == ([], [])

        request = contextvars.ContextVar("request")
        log.addFilter(lambda record: request.get())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert run(lambda: log.filters) == []
        assert "cannot be pickled" in str(caught[0].message)

        os.chdir("below")
        sys.path.append(os.getcwd())
        os.environ.update(MODE="x", RANK="7")
        del os.environ["GONE"]
        import late
        def look():
            return os.getcwd(), late.MODE, os.environ["RANK"], "GONE" in os.environ
        assert run(look) == (os.getcwd(), "x", "0", False)
        """,
    )
    assert printed == "[0] A SHOWN\n[0] B SHOWN\n"


def test_a_scripts_settings_hold_in_its_ranks(box):
    box.write("class Slow(UserWarning): pass", "noisy.py")
    printed = passes(
        box,
        """
        import logging, warnings, noisy

        layout = "{name}: {message}"
        logging.basicConfig(level=logging.INFO, stream=sys.stdout, format=layout, style="{")
        logging.getLogger("quiet").setLevel(logging.ERROR)
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", noisy.Slow)
        np.seterr(divide="raise")
        print("once", flush=True)

        def work(rank):
            logging.getLogger("mine").info("hello")
            logging.getLogger("quiet").warning("hush")
            assert "noisy" not in sys.modules
            warnings.warn("fine", type("Slower", (importlib.import_module("noisy").Slow,), {}))
            for call in (lambda: warnings.warn("bad"), lambda: np.ones(1) / 0):
                with contextlib.suppress(UserWarning, FloatingPointError):
                    print(call())

        dist.spawn(work)
        """,
        env={"PYTHONWARNINGS": ""},
    )
    assert printed == "once\n[0] mine: hello\n"
