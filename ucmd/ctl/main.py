"""The commands of `ucmctl`. Each imports its heavy libraries only when it runs."""

from ucmd.commands import VersionFlag, fail, new_app
from ucmd.ctl import contents, status
from ucmd.ctl.bench.command import bench
from ucmd.ctl.demo.command import demo
from ucmd.ctl.doctor.command import doctor
from ucmd.ctl.install_mindie import install_mindie, uninstall_mindie
from ucmd.ctl.install_service import install_service
from ucmd.ctl.pins import pins
from ucmd.ctl.reload import reload
from ucmd.ctl.simulate.command import simulate
from ucmd.ctl.trace.command import trace
from ucmd.proxy.command import proxy

app = new_app()
app.command()(status.ping)
app.command()(status.stats)
app.command()(doctor)
app.command()(contents.ls)
app.command()(contents.flush)
app.command()(contents.purge)
app.command()(pins)
app.command()(reload)
app.command()(bench)
app.command()(simulate)
app.command()(trace)
app.command()(proxy)
app.command()(demo)
app.command()(install_service)
app.command()(install_mindie)
app.command()(uninstall_mindie)


@app.callback(no_args_is_help=True)
def ucmctl(version: VersionFlag = False) -> None:
    """Watch, try and measure the KV-cache daemon."""


def main() -> None:
    try:
        app(prog_name="ucmctl")
    except (OSError, ValueError) as error:
        fail("ucmctl", error)
