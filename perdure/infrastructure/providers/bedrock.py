"""Models on Amazon Bedrock, with AWS's usual credentials or a Bedrock API key."""

import base64
import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Unpack
from urllib.parse import quote

from perdure.infrastructure.config.env_file import Environment
from perdure.infrastructure.providers.cloud import ClaudeByPath, CloudModel, ModelSettings
from perdure.infrastructure.providers.connection import load
from perdure.infrastructure.providers.credentials import ApiKey, CloudIdentity, Sign
from perdure.infrastructure.providers.endpoint import Endpoint, Variables
from perdure.infrastructure.providers.errors import rejected
from perdure.infrastructure.providers.openai_compatible import OpenAICompatibleModel
from perdure.infrastructure.providers.prompt import Prompt
from perdure.infrastructure.providers.reply import Decoder, Reply
from perdure.infrastructure.providers.served_model import Reseller
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.llm.client import LLMRequest, LLMResponse

__all__ = ["BedrockClaudeModel", "BedrockModel"]

REGION_VARIABLES = ("AWS_REGION", "AWS_DEFAULT_REGION")
IDENTITY_VARIABLES = ("AWS_PROFILE", "AWS_ROLE_ARN", "AWS_ACCESS_KEY_ID")
# An exception inside a stream has only a name. One that is not listed is the server's fault.
STATUS_OF_EXCEPTION = {"validationException": 400, "accessDeniedException": 403, "throttlingException": 429}


class _OnBedrock(CloudModel):
    _reseller = Reseller("bedrock", extra="bedrock", in_price_list="aws", in_traces="aws.bedrock")
    _root: ClassVar[str] = ""
    """Where the API begins, below the service's address."""

    def __init__(self, name: str, *, region: str | None = None, **settings: Unpack[ModelSettings]) -> None:
        """`region` defaults to AWS_REGION, and then to that of the AWS profile."""
        self._region = region
        super().__init__(name, **settings)
        self._check_installed("botocore")

    def _find_endpoint(
        self, base_url: str | None, api_key: ApiKey | None, headers: Mapping[str, str]
    ) -> Endpoint:
        if not (self._region or any(map(Environment().get, REGION_VARIABLES))):
            self._region = self._region_of_profile()
        self._region = self._place("region", self._region, *REGION_VARIABLES)
        self._variables = Variables(
            "AWS_ENDPOINT_URL_BEDROCK_RUNTIME",
            ("AWS_BEARER_TOKEN_BEDROCK",),
            f"https://bedrock-runtime.{self._region}.amazonaws.com",
        )
        endpoint = super()._find_endpoint(base_url, api_key, headers)
        return replace(endpoint, url=endpoint.url.removesuffix(self._root) + self._root)

    def _region_of_profile(self) -> str | None:
        self._check_library("botocore", IDENTITY_VARIABLES)
        from botocore.exceptions import BotoCoreError
        from botocore.session import Session

        try:
            region: str | None = Session().get_config_variable("region")
        except BotoCoreError as error:
            raise ConfigError(f"The model {self.name} has no region: {error}. Check AWS_PROFILE.") from None
        return region

    def _usual_credentials(self) -> CloudIdentity:
        self._check_library("botocore", IDENTITY_VARIABLES)
        advice = "Run `aws sso login`, give the machine a role, or set AWS_BEARER_TOKEN_BEDROCK."
        identity = repr([os.environ.get(name) for name in IDENTITY_VARIABLES])
        return CloudIdentity(partial(_signature_v4, str(self._region)), advice, identity)


class BedrockModel(_OnBedrock, OpenAICompatibleModel):
    """A model that Bedrock serves through Chat Completions, such as openai.gpt-oss-120b-1:0."""

    _root = "/openai/v1"


class BedrockClaudeModel(_OnBedrock, ClaudeByPath):
    """Claude on Bedrock, by the id or ARN of a model or an inference profile."""

    _client_classes = ("AsyncAnthropicBedrock",)

    def __init__(self, name: str, *, region: str | None = None, **settings: Unpack[ModelSettings]) -> None:
        super().__init__(name, region=region, **settings)
        self._path = f"/model/{quote(name, safe=':')}/invoke-with-response-stream"

    async def generate(self, request: LLMRequest, on_text: Callable[[str], None]) -> LLMResponse:
        """Make one attempt, as `LLMClient.generate` does. Hosted tools are left out of the request."""
        # Bedrock runs none of Anthropic's hosted tools, and refuses a request that offers one.
        tools = [tool for tool in request.tools if not tool.hosted]
        return await super().generate(replace(request, tools=tools), on_text)

    def _body(self, prompt: Prompt) -> dict[str, Any]:
        # Bedrock reads the betas from the body, and not from their header.
        headers = self._given_client.default_headers if self._given_client else self._endpoint.headers
        betas = next((value for name, value in headers.items() if name.lower() == "anthropic-beta"), "")
        return super()._body(prompt) | {"stream": None, "anthropic_beta": betas.replace(",", " ").split()}

    def _priced_as(self, reply: Reply) -> tuple[str, str]:
        # A global profile costs less than a regional one, and the reply's name does not say which it was.
        return self.name, reply.model

    def _open(self, sdk: Any) -> Any:
        load("botocore.eventstream")  # now, while this is off the event loop
        return super()._open(sdk)

    def _decoder(self) -> Decoder:
        # A client that has middleware turns the frames into server-sent events for it.
        return super()._decoder() if getattr(self._given_client, "middleware", None) else _FrameDecoder()


class _FrameDecoder:
    """AWS's binary event stream, in which each frame holds one of Anthropic's events."""

    is_done = False  # only the end of the body says so

    def __init__(self) -> None:
        self._frames: Any = None

    def feed(self, chunk: bytes) -> Iterator[Any]:
        from botocore.eventstream import EventStreamBuffer, ParserError

        self._frames = self._frames or EventStreamBuffer()
        self._frames.add_data(chunk)
        try:
            frames = list(self._frames)
        except ParserError as error:
            raise ValueError(str(error)) from None
        for frame in frames:
            if frame.headers[":message-type"] != "event":
                name = frame.headers.get(":exception-type") or frame.headers.get(":error-code")
                message = frame.headers.get(":error-message") or json.loads(frame.payload).get("message")
                raise rejected({"code": STATUS_OF_EXCEPTION.get(name, 500), "type": name, "message": message})
            if frame.headers[":event-type"] == "chunk":
                event = json.loads(base64.b64decode(json.loads(frame.payload)["bytes"]))
                if event.get("error"):
                    raise rejected(event)
                yield event


def _signature_v4(region: str) -> Sign:
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.exceptions import NoCredentialsError
    from botocore.session import Session

    credentials = Session().get_credentials()
    if credentials is None:
        raise NoCredentialsError()

    def sign(url: str, body: bytes) -> Mapping[str, str]:
        request = AWSRequest("POST", url, data=body)
        # Freezing them renews those that are about to expire.
        SigV4Auth(credentials.get_frozen_credentials(), "bedrock", region).add_auth(request)
        return dict(request.headers)

    return sign
