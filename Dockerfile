# docker build -t pintpot .                            for the CPU
# docker build -t pintpot --build-arg EXTRA='[gpu]' .  for an NVIDIA GPU
FROM python:3.12 AS build
RUN apt-get update && apt-get install -y --no-install-recommends glslc
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY native native
COPY tools/building tools/building
COPY src src
ARG EXTRA=""
ENV GLSLC=glslc
RUN python -m venv /pintpot && /pintpot/bin/pip install --no-cache-dir ".$EXTRA"

FROM python:3.12-slim
RUN apt-get update && apt-get install -y --no-install-recommends libvulkan1 mesa-vulkan-drivers \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /pintpot /pintpot
RUN useradd --create-home pintpot && install -d -o pintpot /home/pintpot/.cache
USER pintpot
# The container's own loopback is out of reach. Publish the port on the host's.
ENV PATH=/pintpot/bin:$PATH LLAMA_ARG_HOST=0.0.0.0
VOLUME /home/pintpot/.cache
EXPOSE 8080
ENTRYPOINT ["pintpot"]
CMD ["serve", "-m", "demo"]
