import pytest

from boresight.eval.agents.conversation.fixture import LAYOUTS, ConversationFixture


@pytest.fixture(scope="session")
def conversation_fixture(tmp_path_factory):
    """The development workspace, with the family that trains fastest."""
    directory = tmp_path_factory.mktemp("evaluation") / "conversation" / "development"
    layout = LAYOUTS["development"]._replace(versioned_family="nearest")
    fixture = ConversationFixture(directory, layout)
    with fixture.enter_workspace():
        pass
    return fixture
