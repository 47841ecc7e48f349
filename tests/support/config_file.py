"""A daemon's configuration file, which a test edits as an operator would."""

import json

from ucmd.ipc.wire import control


class ConfigFile:
    def __init__(self, path, **settings):
        self.path, self.settings = path, {}
        self.change(**settings)

    def change(self, **settings):
        """None removes a setting."""
        merged = self.settings | settings
        self.settings = {name: value for name, value in merged.items() if value is not None}
        lines = (f"{name} = {json.dumps(value)}\n" for name, value in self.settings.items())
        draft = self.path.with_suffix(".draft")
        draft.write_text("".join(lines))
        draft.chmod(0o600)
        draft.rename(self.path)

    def reload(self, daemon, **settings):
        """Returns the daemon's answer."""
        self.change(**settings)
        with control.connect([daemon.socket], 60) as connection:
            reply = control.call(connection, "reload")
            while "unwritten_bytes" in reply:
                reply = control.receive(connection)
        assert "error" not in reply, reply
        return reply
