FROM python:3.13-slim-trixie AS build
RUN python -m venv /opt/perdure
WORKDIR /source
COPY pyproject.toml requirements.lock README.md LICENSE ./
COPY perdure perdure
# As constraints, the lock fixes every version and leaves the development tools out.
RUN /opt/perdure/bin/pip install --no-cache-dir --constraint requirements.lock ".[all]"

FROM python:3.13-slim-trixie
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home perdure \
    && install --directory --owner perdure /app
COPY --from=build /opt/perdure /opt/perdure
ENV PATH=/opt/perdure/bin:$PATH PYTHONUNBUFFERED=1
USER 10001
WORKDIR /app
EXPOSE 8000
ENTRYPOINT ["perdure"]
CMD ["serve", "--host", "0.0.0.0", "--port", "8000"]
