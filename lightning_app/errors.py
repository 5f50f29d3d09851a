"""The error that a user can mend."""


class UserError(Exception):
    """Bad input. The message names the file or option, the cause and the remedy.

    The command line prints it without a traceback.
    """
