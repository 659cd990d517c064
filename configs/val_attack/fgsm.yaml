defaults: [/attack/fgsm@_here_]
