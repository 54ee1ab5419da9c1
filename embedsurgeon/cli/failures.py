"""Every failure that a user can mend ends as one line and an exit code."""

import errno
from typing import Any

import click

from ..errors import EmbedsurgeonError, first_line
lazy from ..model.devices import is_out_of_memory


class NotMet(click.ClickException):
    """A build can tell a model that failed --require from an error (1) or a mistyped command (2)."""

    exit_code = 3


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            error.ctx = None  # one line, without the usage text
            raise
        except EmbedsurgeonError as error:
            raise click.ClickException(" ".join(str(error).splitlines())) from None
        except (MemoryError, RuntimeError) as error:  # torch's allocators raise the second
            if not is_out_of_memory(error):
                raise
            raise click.ClickException("Out of memory; close other programs or choose a lighter recipe.") from None
        except BrokenPipeError:
            raise
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            remedy = "make room or write to another disk" if full else "check the path and its permissions"
            raise click.ClickException(f"{first_line(error)}; {remedy}.") from None
