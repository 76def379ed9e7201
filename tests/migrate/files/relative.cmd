@ECHO OFF
SETLOCAL EnableDelayedExpansion
:: llama-server.exe -c 1
SET Port=8081
IF NOT DEFINED PORT SET PORT=1
set /a CTX=64*1024
set "KV=-ctk q8_0 -ctv q8_0"
set LLAMA_ARG_ALIAS=R^&D
start "Qwen" /min "%~dp0bin\llama-server.exe" -m "%~dp0models (new)\q.gguf" ^ 
  --port %PORT% -c !ctx! %KV% %* ^
  --chat-template-kwargs "{\"preserve_thinking\": true}" > log.txt 2>&1
  --temp 0.6
timeout /t 5 && start http://localhost:%PORT%
