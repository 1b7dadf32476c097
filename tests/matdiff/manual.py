"""How tests/docs follows docs/matdiff.md, whose commands take meshes and square views."""

from pathlib import Path

import trimesh

from tests.docs.flags import value
from tests.docs.inputs import provide
from tests.docs.vcore_rules import Vcore, output_of
from tests.matdiff import meshes


class MatDiffVcore(Vcore):
    def matdiff_init(self, arguments):
        return self.prints(arguments)

    def prepare(self, arguments):
        provide(lambda path, _: meshes.save_assets(path, 1), arguments[1], None)
        return self.prints([*arguments, "--height=16", "--width=16", "--num-frames=2"])

    def train(self, arguments):
        return self.prints([*arguments, "steps=1", "batch_size=1", "checkpoints.every=0"])

    def run(self, arguments):
        provide(lambda path, _: meshes.save_textured(path), value(arguments, "--mesh"), None)
        out = self.prints([*arguments, "--steps=1", "--texture-size=32"])
        assert trimesh.load_mesh(Path(output_of(arguments))).visual.material.baseColorTexture.size == (32, 32)
        return out
