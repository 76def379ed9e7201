<# llama-server.exe -c 1 #>
param(
    [int]$Ctx = 131072,
    [string]$Dir = 'D:\Bob''s models'
)
$ErrorActionPreference = "Stop"
$model = Join-Path $Dir "q.gguf"
if (-not (Test-Path $model)) { Write-Host "No llama-server -m $model"; exit 1 }
$flags = @(
    "-m", $Model,   # names have no case
    "-c", $Ctx
    '--tensor-split', '3,2',
    "--chat-template-kwargs", '{\"preserve_thinking\":true}'
)
$flags += "--alias", "qwen-$($Ctx)"
.\llama-server.exe @flags -np 2 2>&1 | Tee-Object log.txt
