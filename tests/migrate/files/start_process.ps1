$exe = "$PSScriptRoot\llama-server.exe"
Start-Process -FilePath $exe -ArgumentList "-m `"C:\my models\q.gguf`" -c 8192 -ts 1,1" -NoNewWindow -Wait
