"""`shardload check`: every problem with a checkpoint, before a job is queued."""

from argparse import Namespace

from shardload.catalog.survey import Survey
from shardload.cli.display import say, show_json
from shardload.cli.options import access_of
from shardload.loading.diagnosis import diagnose
from shardload.ranks.peers import Peers

UNSOUND = 1


def run(args: Namespace) -> int:
    survey = Survey(Peers(), args.checkpoint, access_of(args))
    problems, source = diagnose(survey, args.deep), survey.directory.location
    if args.json:
        show_json({"source": source, "deep": args.deep, "problems": problems})
    else:
        for problem in problems:
            say(f"- {problem}")
        scope = "" if args.deep else " in its configs, headers and shapes"
        say(f"{source}: {len(problems) or 'no'} problem{'' if len(problems) == 1 else 's'}{scope}.")
    return UNSOUND if problems else 0
