defaults: [/attack/apgd@_here_]
