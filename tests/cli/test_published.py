"""The commands, on data as it is published."""

import json

import pytest

import raypipe
from tests import writers
from tests.command import as_json, command
