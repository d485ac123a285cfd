"""What the master runs to start a release: `python -m rollcluster.template.boot`.

This process is the release's template. It forks, and each fork goes on from there as a worker:

    configure -> fork -> import the app -> take a slot -> work -> exit
    configure -> import the app -> fork -> take a slot -> work -> exit     with preload

Nothing of Python is patched on the way, and a worker leaves by unwinding this stack.
"""

import atexit
import faulthandler
import gc
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NoReturn

import msgspec

from rollcluster import engines, hooks, wire
from rollcluster.app.context import context
from rollcluster.app.loader import Application, from_target, interface_of, warm_frameworks
from rollcluster.cache.client import lifecycle as cache
from rollcluster.common import process
from rollcluster.config.configuration import Configuration
from rollcluster.config.cpus import usable_cpus
from rollcluster.config.options import check
from rollcluster.engines.eventloop import call_in_loop
from rollcluster.errors import ConfigError
from rollcluster.logs import handler as logs
from rollcluster.peers.active import peers
from rollcluster.runner import ending, signals
from rollcluster.runner.sources import drop_stale_bytecode, import_from_kept, own_modules
from rollcluster.runner.supervised import SupervisedWorker
from rollcluster.settings import Settings
from rollcluster.tasks import client as tasks
from rollcluster.tasks.definitions import Tasks
from rollcluster.template import preloading, program
from rollcluster.template.forking import fork_on_request
from rollcluster.template.gunicorn_hooks import GunicornHooks
from rollcluster.wire import template
from rollcluster.wire.channel import Channel
from rollcluster.wire.messages import SERVICE, SINGLETON, WEB

# An import mostly builds objects that stay, so collecting less often makes it a fifth quicker.
IMPORT_GC_THRESHOLD = 20_011  # not a round number, which an app might choose too


def main() -> None:
    version, fd = map(int, os.environ.pop(template.BOOT_VARIABLE).split(":"))
    if version != wire.VERSION:
        sys.exit(wire.WRONG_VERSION)
    channel = Channel(socket.socket(fileno=fd), template.to_template)
    try:
        order, _ = channel.receive()
    except EOFError:  # the master could not start, and has said why
        return
    Boot(channel, order).run()


class Boot:
    """One process, on its way from template to worker."""

    _worker: SupervisedWorker  # after the fork

    def __init__(self, channel: Channel, order: template.Configure) -> None:
        self._channel = channel  # the template's
        self._order = order
        self._configuration = Configuration(order.files, order.fixed)
        self._hooks: GunicornHooks | None = None
        self._is_preloading = False
        self._is_in_loop = order.in_loop
        signal.signal(process.QUIT_HOOK_SIGNAL, lambda *_: None)
        atexit.register(ending.flush_channel)  # now, so that it comes after all the app's handlers
        context.channel = channel
        context.generation, context.release = order.generation, order.release
        # On its first run, a script must not overwrite what the fleet's other hosts have saved.
        if not (order.launch.is_program and order.generation == 1 and order.fixed.cluster):
            self._attach()
        cache.enter_template()

    def run(self) -> None:
        try:
            with self._reporting_failure():
                self._import()
        finally:
            if self._hooks:
                self._hooks.leave_worker()

    @contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        """Tell the master why, and exit. The app's exit handlers run, as after any exception."""
        try:
            yield
        except BaseException as error:
            if context.is_exiting or not context.channel:  # the app's own forks have none
                raise
            ending.leave(process.report_failure(context.channel, error), time.monotonic())

    def _import(self) -> NoReturn:
        order, launch = self._order, self._order.launch
        drop_stale_bytecode(order.source_directories, launch.started_ns)
        program.set_path(launch)
        settings = self._configuration.apply(check(launch.given, "at launch"))
        if peers.has_gunicorn_hooks:
            self._hooks = GunicornHooks(order.addresses)
        wants_preload = settings.preload == "always"
        self._is_preloading = wants_preload if order.preload is None else order.preload
        if self._is_preloading:
            engines.patch(settings)
            import_from_kept(kept := order.kept)
        else:
            if launch.serves_http:
                # A wrong guess costs little if it is WSGI, whose engine is small.
                guess = order.likely_interface or "wsgi"
                likely = guess if settings.interface == "auto" else settings.interface
                engines.preload(None, likely, settings)
            kept = self._fork(None)
            engines.patch(settings)
        self._gc_threshold = gc.get_threshold()[0]
        if self._gc_threshold:
            gc.set_threshold(IMPORT_GC_THRESHOLD)
        if launch.is_program:
            context.on_start = lambda app, given: self._work(app, self._configuration.apply(given))
            program.run_until_start(launch, kept)
        load = partial(from_target, launch.target, is_factory=launch.kind == "factory")
        # uvicorn's workers import an app inside their event loop, and some apps rely on that.
        self._work(call_in_loop(load, settings) if self._is_in_loop else load(), settings)

    def _attach(self) -> None:
        address = self._order.address
        context.attach(lambda: address)

    def _work(self, app: Application, settings: Settings) -> NoReturn:
        """The import has ended. Under `start()`, this runs inside that call."""
        with self._reporting_failure():
            if self._hooks and self._is_preloading:
                app = self._hooks.share(app)
            report = self._finish_import(app, settings)
            if self._is_preloading:
                self._share_import(report)
            else:
                self._worker.channel.send(report)
            self._worker.run(app, settings)

    def _finish_import(self, app: Application, settings: Settings) -> template.Imported:
        if not context.has_master:
            with cache.adding_private_entries():
                self._attach()
        pools = _pools(app, settings)
        if not self._is_preloading:
            warm_frameworks()
        if gc.get_threshold()[0] == IMPORT_GC_THRESHOLD:  # or else the app has set its own
            gc.set_threshold(self._gc_threshold)
        logs.route(settings)
        signals.take_over()
        if app.app is not None or (app.serves_http and self._is_preloading):
            interface = interface_of(app.app, settings) if app.app is not None else None
            engines.preload(interface, self._order.likely_interface, settings)
        return template.Imported(
            settings=msgspec.structs.replace(settings, conf={}),
            files=self._configuration.files.texts,
            pools=pools,
            serves_http=app.serves_http,
            has_before_release=bool(hooks.releasing.functions),
            warnings=list(self._configuration.warnings),
            notes=list(self._configuration.notes),
            sources=own_modules(),
            revision=os.environ.get("ROLLCLUSTER_RELEASE"),
        )

    def _share_import(self, report: template.Imported) -> None:
        """Returns only in a worker."""
        cache.disconnect()
        tasks.disconnect()
        report.warnings.extend(preloading.warnings(self._channel.fileno()))
        self._fork(report)
        self._worker.preloaded = report.sources
        preloading.reseed()
        warm_frameworks()

    def _fork(self, imported: template.Imported | None) -> template.KeptModules:
        """Serve as the template. Returns only in a new process, with what that must import from."""
        cluster = self._order.cluster
        process.set_title(cluster, f"template g{self._order.generation}")
        hook_report = None
        if self._hooks:
            is_new, is_first = not self._order.is_restored, self._order.generation == 1
            hook_report = self._hooks.start(is_first=is_new and is_first, is_reload=is_new)
        gc.freeze()  # the collector would otherwise write to, and so copy, every shared page
        signals.take_over()
        report = template.Configured(imported, hook_report)
        order, (channel_fd, crash_file) = fork_on_request(self._channel, report, self._hooks)

        signals.give_back_in_children()
        faulthandler.enable(crash_file)
        faulthandler.register(process.STACK_SIGNAL, crash_file, chain=True)
        faulthandler.register(process.DUMP_SIGNAL, crash_file)
        context.generation, self._is_in_loop = order.generation, order.in_loop
        self._worker = SupervisedWorker(channel_fd, cluster, self._hooks)
        import_from_kept(order.kept)
        if self._hooks:
            self._hooks.enter_worker()
        return order.kept


def _pools(app: Application, settings: Settings) -> dict[str, int]:
    """In the order of rolling: services first, so that new handlers find their new tasks."""
    pools = {}
    for name, service in settings.services.items():
        Tasks(name, service)  # imports it
        pools[SERVICE + name] = (service.workers or usable_cpus()) if service.autostart else 0
    if app.serves_http or app.function:
        pools[WEB] = settings.workers or usable_cpus()
    pools |= {SINGLETON + name: 1 for name in hooks.singletons}
    if not pools:
        raise ConfigError(
            "there is nothing to run; give an app, a function, a service or a singleton"
        )
    return pools


if __name__ == "__main__":
    main()
